"""The part of Envoy's external processing protocol that the picker uses, and gRPC's health check.

The messages are declared here by their field numbers, since the package that has them compiled, xds-protos, overwrites
OpenTelemetry's files. `make test-envoy` holds them against a real Envoy.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, struct_pb2

PROCESSOR = "envoy.service.ext_proc.v3.ExternalProcessor"
HEALTH = "grpc.health.v1.Health"
FULL_DUPLEX_STREAMED = 4  # a body mode
APPEND, OVERWRITE = 0, 2  # a header's `append_action`
SERVING, NOT_SERVING = 1, 2

# Each field's number and type. `*` repeats it, and `?` makes it one of the message's alternatives.
_MESSAGES = {
    "HeaderValue": {"key": (1, "string"), "value": (2, "string"), "raw_value": (3, "bytes")},
    "HeaderMap": {"headers": (1, "*HeaderValue")},
    "HttpHeaders": {"headers": (1, "HeaderMap"), "end_of_stream": (3, "bool")},
    "HttpBody": {"body": (1, "bytes"), "end_of_stream": (2, "bool")},
    "Empty": {},
    "Namespace": {"key": (1, "string"), "value": (2, ".google.protobuf.Struct")},
    "Metadata": {"filter_metadata": (1, "*Namespace")},
    "ProtocolConfiguration": {"request_body_mode": (1, "int32"), "response_body_mode": (2, "int32")},
    "ProcessingRequest": {
        "request_headers": (2, "?HttpHeaders"),
        "response_headers": (3, "?HttpHeaders"),
        "request_body": (4, "?HttpBody"),
        "response_body": (5, "?HttpBody"),
        "request_trailers": (6, "?Empty"),
        "response_trailers": (7, "?Empty"),
        "metadata_context": (8, "Metadata"),
        "protocol_config": (11, "ProtocolConfiguration"),
    },
    "HeaderValueOption": {"header": (1, "HeaderValue"), "append_action": (3, "int32")},
    "HeaderMutation": {"set_headers": (1, "*HeaderValueOption"), "remove_headers": (2, "*string")},
    "BodyMutation": {"streamed_response": (3, "HttpBody")},
    "CommonResponse": {
        "header_mutation": (2, "HeaderMutation"),
        "body_mutation": (3, "BodyMutation"),
        "clear_route_cache": (5, "bool"),
    },
    "PartResponse": {"response": (1, "CommonResponse")},
    "HttpStatus": {"code": (1, "int32")},
    "ImmediateResponse": {"status": (1, "HttpStatus"), "headers": (2, "HeaderMutation"), "body": (3, "bytes")},
    "ProcessingResponse": {
        "request_headers": (1, "?PartResponse"),
        "response_headers": (2, "?PartResponse"),
        "request_body": (3, "?PartResponse"),
        "response_body": (4, "?PartResponse"),
        "request_trailers": (5, "?Empty"),
        "response_trailers": (6, "?Empty"),
        "immediate_response": (7, "?ImmediateResponse"),
        "dynamic_metadata": (8, ".google.protobuf.Struct"),
    },
    "HealthCheckRequest": {"service": (1, "string")},
    "HealthCheckResponse": {"status": (1, "int32")},
}


def _declare() -> Any:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(
        name="warmroute/picker.proto", package="warmroute.picker", syntax="proto3"
    )
    file.dependency.append(struct_pb2.DESCRIPTOR.name)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, marked) in fields.items():
            kind = marked.lstrip("*?")
            label = kinds.LABEL_REPEATED if marked.startswith("*") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            field.type = getattr(kinds, f"TYPE_{kind.upper()}", kinds.TYPE_MESSAGE)
            if field.type == kinds.TYPE_MESSAGE:
                field.type_name = kind
            if marked.startswith("?"):
                field.oneof_index = 0
        if any(field.HasField("oneof_index") for field in message.field):
            message.oneof_decl.add(name="part")
    return descriptor_pool.Default().AddSerializedFile(file.SerializeToString()).message_types_by_name


_DECLARED = _declare()
ProcessingRequest: Any = message_factory.GetMessageClass(_DECLARED["ProcessingRequest"])
ProcessingResponse: Any = message_factory.GetMessageClass(_DECLARED["ProcessingResponse"])
HealthCheckRequest: Any = message_factory.GetMessageClass(_DECLARED["HealthCheckRequest"])
HealthCheckResponse: Any = message_factory.GetMessageClass(_DECLARED["HealthCheckResponse"])
