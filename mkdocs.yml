site_name: bide
site_description: Retries, circuit breakers and rate limits on one scheduler

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: index.md
  - tutorial.md
  - retrying.md
  - backoff.md
  - breaker.md
  - limiters.md
  - overload.md
  - composing.md
  - cancellation.md
  - http.md
  - redis.md
  - telemetry.md
  - testing.md
  - migrating.md
  - benchmarks.md
  - api.md
  - architecture.md
