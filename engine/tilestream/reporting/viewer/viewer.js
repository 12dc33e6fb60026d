// What must happen in the browser: keys that cannot wait for the server, and the table's order. The rest is Python.
const viewer = {
  stored: (name) => JSON.parse(sessionStorage.getItem(`tilestream-${name}`)) ?? undefined,
  store: (name, value) => sessionStorage.setItem(`tilestream-${name}`, JSON.stringify(value)),
  create: (tag, properties) => Object.assign(document.createElement(tag), properties),
  slideAddress: (id) => `/slide?${new URLSearchParams({ id })}`,

  // The key in lower case, unless it is typed into a field or belongs to a shortcut of the browser.
  keyOf(event) {
    const isTyped = event.target.matches("input:not([type=checkbox]), textarea");
    return isTyped || event.ctrlKey || event.metaKey || event.altKey ? "" : event.key.toLowerCase();
  },

  // The table of slides.
  rowId: (id) => `slide ${id}`,
  statusClasses: Object.fromEntries(
    ["accepted", "rejected", "undecided", "failed", "empty"].map((name) => [name, (cell) => cell.value === name]),
  ),
  slideLink: (id) => viewer.create("a", { href: viewer.slideAddress(id), textContent: id, tabIndex: -1 }),
  thumbnail: (id, v) => viewer.create("img", { src: `/mask?${new URLSearchParams({ id, v, small: 1 })}`, alt: "" }),
  fetchRows: () => (viewer.rows = fetch("/rows").then((response) => response.json())),
  isTableKey: (event) => /^([arxcu]|enter|arrowup|arrowdown)$/.test(viewer.keyOf(event)),

  async startTable(table) {
    viewer.table = table;
    table.setGridOption("rowData", await viewer.rows);
    table.addEventListener("cellFocused", viewer.selectFocusedRow);
    table.addEventListener("cellEditRequest", (edit) => emitEvent("comment", edit.data.id, edit.newValue ?? ""));
    table.addEventListener("cellDoubleClicked", (cell) => cell.colDef.editable || viewer.pressInTable("enter"));
    for (const change of ["sortChanged", "filterChanged"]) {
      table.addEventListener(change, () => {
        table.getDisplayedRowCount() && table.ensureIndexVisible(0);
        table.clearFocusedCell();
        viewer.selectRow(table.getDisplayedRowAtIndex(0));
        viewer.storeTable();
      });
    }
    document.addEventListener("keydown", (event) => {
      const controls = event.key === "Enter" ? ".ag-popup, .ag-header, button, a" : ".ag-popup";
      if (!viewer.isTableKey(event) || event.target.closest(controls)) return;
      event.preventDefault();
      event.stopPropagation();
      if (!event.repeat || event.key.startsWith("Arrow")) viewer.pressInTable(viewer.keyOf(event));
    }, true);
    addEventListener("focus", () => emitEvent("return"));
    viewer.storeTable();
    viewer.focusRow(table.getRowNode(viewer.rowId(viewer.stored("slide")))?.rowIndex ?? 0);
  },
  filterTable(model) {
    viewer.table.setFilterModel(model);
    viewer.focusRow(0); // Otherwise Enter would press the button again.
  },
  storeTable() {
    const { sort, filter, columnSizing } = viewer.table.getState();
    const order = [];
    viewer.table.forEachNodeAfterFilterAndSort((row) => order.push(row.data.id));
    viewer.store("table", { sort, filter, columnSizing, partialColumnState: true });
    viewer.store("order", order);
  },
  selectRow(row) {
    if (row === viewer.row) return;
    viewer.row = row;
    row?.setSelected(true, true);
    if (row) emitEvent("row", row.data.id);
  },
  // The table's events arrive late, so the focus is read from the table itself.
  selectFocusedRow() {
    const cell = viewer.table.getFocusedCell();
    if (cell) viewer.selectRow(viewer.table.getDisplayedRowAtIndex(cell.rowIndex));
  },
  focusRow(index) {
    const row = viewer.table.getDisplayedRowAtIndex(index);
    if (!row) return;
    viewer.table.ensureIndexVisible(index);
    viewer.table.setFocusedCell(index, "id");
    viewer.selectRow(row);
  },
  // The focus moves without waiting for the server, so each of several quick keys decides its own row.
  pressInTable(key) {
    viewer.selectFocusedRow();
    const { table, row } = viewer;
    if (!row) return;
    if (key.startsWith("arrow")) return viewer.focusRow(row.rowIndex + (key === "arrowup" ? -1 : 1));
    if (key === "enter") return location.assign(viewer.slideAddress(row.data.id));
    if (key === "c") {
      table.setFocusedCell(row.rowIndex, "comment");
      return table.startEditingCell({ rowIndex: row.rowIndex, colKey: "comment" });
    }
    emitEvent("key", key, row.data.id);
    viewer.focusRow(row.rowIndex + (key === "a" || key === "r"));
  },
  updateRows(changes, focus) {
    for (const [id, cells] of changes) {
      const row = viewer.table.getRowNode(viewer.rowId(id));
      row?.updateData({ ...row.data, ...cells });
      if (focus) viewer.focusRow(row?.rowIndex);
    }
  },

  // The page of one slide. Leaflet is loaded later than its options, hence the getter.
  mapOptions: (minZoom, maxZoom) => ({
    get crs() { return L.CRS.Simple; },
    minZoom, maxZoom, attributionControl: false, fadeAnimation: false, wheelPxPerZoomLevel: 120,
  }),
  focusMap: (id) => getElement(id).$el.focus(),
  // The user's own zooming stops at whole steps, where the pictures are sharpest.
  showOnMap(id, method, ...view) {
    const { map } = getElement(id);
    map.on("zoom moveend", viewer.markWholePixels); // Leaflet adds a listener only once.
    map.options.zoomSnap = 0;
    map[method](...view, { animate: false });
    map.options.zoomSnap = 1;
  },
  markWholePixels({ target: map }) {
    map.getPane("tilePane").classList.toggle("whole-pixels", [map.getZoom(), devicePixelRatio].every(Number.isInteger));
  },
  neighbours(id) {
    const order = viewer.stored("order") ?? [];
    const index = order.indexOf(id);
    return index < 0 ? null : [order[index - 1] ?? null, id, order[index + 1] ?? null];
  },
  startSlide(id) {
    viewer.store("slide", id);
    addEventListener("focus", () => emitEvent("return"));
    // The field's own events are delayed, so the key that follows a comment would overtake them.
    document.addEventListener("change", ({ target }) => {
      if (target.matches(".comment input")) emitEvent("comment", target.value);
    }, true);
    document.addEventListener("keydown", (event) => {
      const key = viewer.keyOf(event);
      if (event.target.closest(".comment") && ["Enter", "Escape"].includes(event.key)) {
        document.querySelector(".leaflet-container").focus();
      } else if (key === "c") {
        event.preventDefault();
        document.querySelector(".comment input").focus();
      } else if (["+", "-", "="].includes(key)) {
        document.querySelector(".leaflet-container").focus(); // Leaflet zooms only while it has the focus.
      } else if (/^([arxunptfg1-9]|escape)$/.test(key) && !event.repeat) {
        emitEvent("key", key === "t" && event.shiftKey ? "T" : key);
      }
    }, true);
  },
};

// The cookie now holds the token, so the address can be copied without it.
{
  const address = new URL(location);
  address.searchParams.delete("token");
  if (location.search.includes("token=")) history.replaceState(null, "", address);
}
// A picture that cannot be read leaves a gap, and not the browser's icon for a broken picture.
document.addEventListener("error", ({ target }) => target.classList.add("missing"), true);
// A page from the browser's back-forward cache would show old decisions.
addEventListener("pageshow", (event) => event.persisted && location.reload());
