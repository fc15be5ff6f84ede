# `make docs` builds the site. docs/mkdocs_hooks.py adds the README and the examples to these pages.
site_name: isotrain
site_dir: build/site
strict: true
# The site then also opens from a disk.
use_directory_urls: false
hooks: [docs/mkdocs_hooks.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [docs/site.css]

validation:
  nav: {omitted_files: warn, absolute_links: warn}
  links: {anchors: warn, absolute_links: warn, unrecognized_links: warn}
not_in_nav: /examples/

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 4}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            heading_level: 3

nav:
  - Overview: README.md
  - Start:
      - Tutorial: docs/tutorial.md
      - Examples: docs/examples.md
      - docs/layouts.md
      - docs/generation.md
      - docs/troubleshooting.md
  - Your own loop:
      - docs/engine.md
      - docs/data.md
      - docs/exactness.md
      - docs/local-view.md
      - docs/verify.md
  - Front ends:
      - docs/transformers.md
      - docs/lightning.md
      - docs/migration.md
      - docs/trainer.md
      - docs/recipes.md
      - docs/models.md
  - Memory and speed:
      - docs/tensor-parallelism.md
      - docs/pipelines.md
      - docs/precision.md
      - docs/offload.md
      - docs/kernels.md
      - docs/planner.md
      - docs/benchmarks.md
  - Running jobs:
      - docs/launching.md
      - docs/configuration.md
      - docs/failures.md
      - docs/tracking.md
      - docs/checkpoints.md
      - docs/storage.md
      - docs/formats.md
  - API reference: docs/api.md
  - Development:
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/testing.md
