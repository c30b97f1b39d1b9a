# The same targets that .ci/run calls, with the same tools.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: system
        pass_filenames: false
      - id: docs
        name: make docs
        entry: make docs
        language: system
        pass_filenames: false
        files: ^(docs/|gradtx/|mkdocs\.yml)
