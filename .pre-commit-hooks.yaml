- id: hooklog
  name: hooklog check
  description: Find logging faults in training code.
  entry: hooklog check --
  language: python
  types_or: [python, jupyter, yaml]
  require_serial: true
