"""`make gpu-check` runs every GPU test and benchmark within a time limit. docs/untried.md describes it."""
