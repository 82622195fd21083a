version: v2
modules:
  - path: proto
lint:
  use: [STANDARD, COMMENT_ENUM, COMMENT_MESSAGE, COMMENT_RPC, COMMENT_SERVICE]
  # The folder is named for the Python package, since `gradwire` is the client's.
  except: [PACKAGE_DIRECTORY_MATCH]
breaking:
  use: [FILE, FIELD_NO_DELETE_UNLESS_NAME_RESERVED, FIELD_NO_DELETE_UNLESS_NUMBER_RESERVED]
  # The last release has ValueAndGrad.steps and .loss, and the types that only they used. A field of that
  # file may go only if it is reserved, and the loss of a type that a field still has is reported for the field.
  ignore_only:
    FIELD_NO_DELETE: [proto/gradwire_proto/v1/program.proto]
    MESSAGE_NO_DELETE: [proto/gradwire_proto/v1/program.proto]
    ENUM_NO_DELETE: [proto/gradwire_proto/v1/program.proto]
