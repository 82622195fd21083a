version: v2
modules:
  - path: proto
lint:
  use: [STANDARD, COMMENT_ENUM, COMMENT_MESSAGE, COMMENT_RPC, COMMENT_SERVICE]
  # The folder is named for the Python package, since `gradwire` is the client's.
  except: [PACKAGE_DIRECTORY_MATCH]
breaking:
  use: [FILE]
