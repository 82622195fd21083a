from gradwire_proto.v1 import graph_pb2 as _graph_pb2
from gradwire_proto.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Guards(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    GUARDS_UNSPECIFIED: _ClassVar[Guards]
    GUARDS_ON: _ClassVar[Guards]
    GUARDS_STRICT: _ClassVar[Guards]
GUARDS_UNSPECIFIED: Guards
GUARDS_ON: Guards
GUARDS_STRICT: Guards

class ValueAndGrad(_message.Message):
    __slots__ = ("inputs", "wrt", "graph", "encoded_graph", "graph_digest", "guards")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    WRT_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    ENCODED_GRAPH_FIELD_NUMBER: _ClassVar[int]
    GRAPH_DIGEST_FIELD_NUMBER: _ClassVar[int]
    GUARDS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    wrt: _containers.RepeatedScalarFieldContainer[int]
    graph: _graph_pb2.Graph
    encoded_graph: bytes
    graph_digest: bytes
    guards: Guards
    def __init__(self, inputs: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., wrt: _Optional[_Iterable[int]] = ..., graph: _Optional[_Union[_graph_pb2.Graph, _Mapping]] = ..., encoded_graph: _Optional[bytes] = ..., graph_digest: _Optional[bytes] = ..., guards: _Optional[_Union[Guards, str]] = ...) -> None: ...

class Fetch(_message.Message):
    __slots__ = ("inputs",)
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    def __init__(self, inputs: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ...) -> None: ...

class Evaluate(_message.Message):
    __slots__ = ("inputs", "graph", "encoded_graph", "graph_digest", "guards")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    ENCODED_GRAPH_FIELD_NUMBER: _ClassVar[int]
    GRAPH_DIGEST_FIELD_NUMBER: _ClassVar[int]
    GUARDS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    graph: _graph_pb2.Graph
    encoded_graph: bytes
    graph_digest: bytes
    guards: Guards
    def __init__(self, inputs: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., graph: _Optional[_Union[_graph_pb2.Graph, _Mapping]] = ..., encoded_graph: _Optional[bytes] = ..., graph_digest: _Optional[bytes] = ..., guards: _Optional[_Union[Guards, str]] = ...) -> None: ...
