site_name: tilestream
site_description: A GPU streaming engine for whole-slide pathology images
exclude_docs: "*.py"

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy, search.highlight]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [engine]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - index.md
      - install.md
      - tutorial.md
      - other-tools.md
  - Slides and features:
      - slides.md
      - remote.md
      - archives.md
      - tiles.md
      - quality.md
      - viewer.md
      - embed.md
      - encoders.md
      - slide-vectors.md
  - Training:
      - training-loop.md
      - pretraining.md
      - evaluate.md
  - Analyses:
      - cohorts.md
      - classify.md
      - regress.md
      - explain.md
      - survival.md
      - predict.md
      - clusters.md
      - filter.md
      - report.md
      - studies.md
      - papers.md
  - Reference:
      - commands.md
      - python.md
      - glossary.md
      - speed.md
      - untried.md
      - developing.md
