# MkDocs refuses a config file inside its docs folder, so `make docs` passes this file on standard input.
# Paths are therefore relative to the repository's root.
site_name: transformer
docs_dir: docs
site_dir: build/site
exclude_docs: mkdocs.yml
use_directory_urls: false  # Links then also work when the pages are opened without a server.

# The site must load nothing from other hosts. Web fonts, Mermaid diagrams, repo_url and the offline plugin all would.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # These anchors match GitHub's, so that links work in the repository too.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search:
      # Chinese has no spaces, so each Chinese character is indexed as a word.
      separator: '[\s\-,:;()"/，。、：；（）]+|(?=[\u4e00-\u9fff])'
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            filters: ["!^_"]

nav:
  - Home: index.md
  - quickstart.md
  - Guides:
      - training.md
      - fine-tuning.md
      - pre-training.md
      - accelerators.md
      - large-models.md
      - decoding.md
      - corpora.md
      - serving.md
      - benchmarking.md
      - evaluation.md
      - cleaning.md
      - languages.md
      - distillation.md
      - placeholders.md
      - documents.md
      - details.md
      - python.md
      - research.md
      - exporting.md
      - tracing.md
  - migrating.md
  - faq.md
  - Reference:
      - settings.md
      - decoding-options.md
      - files.md
      - pretrained.md
      - hardware.md
      - performance.md
      - recipes.md
      - data.md
      - how-it-works.md
      - api.md
      - architecture.md
      - changelog.md
  - 中文:
      - README.zh.md
      - quickstart.zh.md
      - how-it-works.zh.md
