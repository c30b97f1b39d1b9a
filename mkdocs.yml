site_name: gradtx
strict: true
use_directory_urls: false
theme:
  name: material
  font: false
  features: [navigation.sections, toc.integrate, content.code.copy]
extra_css: [style.css]
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            separate_signature: true
            show_source: false
            show_bases: false
            heading_level: 3
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            members_order: source
            line_length: 100
nav:
  - index.md
  - Using it:
      - migrating.md
      - optimizers.md
      - parameters.md
      - frameworks.md
      - devices.md
      - accumulation.md
      - multi-node.md
      - memory.md
      - 8-bit.md
      - precision.md
      - checkpoints.md
      - own-loop.md
      - recipes.md
      - examples.md
  - Large batches:
      - batch-size.md
      - why-large-batches.md
      - study.md
  - Reference:
      - api.md
      - reference.md
      - benchmarks.md
      - h100.md
      - limits.md
  - Extending it:
      - writing-transforms.md
      - architecture.md
