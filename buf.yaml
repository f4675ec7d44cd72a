version: v2
modules:
  - path: .
    includes: [kvbaton/protos]
lint:
  use: [BASIC, ENUM_VALUE_PREFIX, ENUM_ZERO_VALUE_SUFFIX]
  # The folder is the Python import path; the package is the name on the wire.
  except: [PACKAGE_DIRECTORY_MATCH]
breaking:
  use: [WIRE_JSON]
