site_name: bide
site_description: Retries, circuit breakers and rate limits on one scheduler

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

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
  - Guides:
      - http.md
      - batch.md
      - service.md
      - services.md
      - connections.md
      - pool.md
      - redis.md
      - telemetry.md
      - testing.md
      - migrating.md
  - Reference:
      - retrying.md
      - backoff.md
      - overload.md
      - breaker.md
      - limiters.md
      - composing.md
      - guards.md
      - cancellation.md
      - api.md
  - Inside:
      - benchmarks.md
      - architecture.md
