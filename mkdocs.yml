site_name: fnlab
site_description: JAX's way of training, in PyTorch
strict: true
exclude_docs: "*.py"
use_directory_urls: false  # The built pages then open straight from the disk.
theme:
  name: readthedocs
  highlightjs: false  # Pygments highlights the code as the pages are built.

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.superfences
  - pymdownx.highlight:
      noclasses: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options:  # A `Returns:` section is one text, however many lines it has.
              returns_multiple_items: false
              returns_named_value: false
            extensions: [docs/docstring_sections.py]
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            merge_init_into_class: true
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Tutorial: tutorial.md
  - The library:
      - functional.md
      - modules.md
      - compiling.md
      - training.md
      - callbacks.md
      - sweeps.md
      - debugging.md
      - checkpoints.md
      - measuring.md
      - recipes.md
      - from-torch-optim.md
  - The five systems:
      - python.md
      - iris.md
      - nova.md
      - ternary.md
      - forecast.md
      - agent.md
      - fine-tuning.md
      - exports.md
      - adding-a-system.md
  - Data:
      - text-data.md
      - image-data.md
      - series-data.md
      - pair-data.md
      - puzzle-data.md
  - Look-up:
      - reference.md
      - cache.md
      - performance.md
      - architecture.md
