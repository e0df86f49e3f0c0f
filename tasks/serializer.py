"""The serializer through which Prefect reads and writes the files of `result_files`."""

from typing import Any

from prefect.serializers import Serializer

from nerp.tasks.result_files import SERIALIZER_TYPE, deserialize_result, serialize_result


class ArraySerializer(Serializer):
    type: str = SERIALIZER_TYPE

    def dumps(self, obj: Any) -> bytes:
        return serialize_result(obj)

    def loads(self, blob: bytes) -> Any:
        return deserialize_result(blob)
