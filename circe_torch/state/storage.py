"""Format 2: a module's whole fitted state as one tensor of bytes.

The bytes are a safetensors file. Its entry ``manifest`` is the tree as JSON, and the other entries
are the tree's tensors. So a state dict has the same keys before and after `fit`, whatever was
fitted; no cast or weight average can touch it; and opening it runs no code.
"""

import copy
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from circe_torch.state.records import RECORDS, fields_of, stored_name

FORMAT_VERSION = 2

PLAIN = (type(None), bool, int, float, str)


class StateBytes(Tensor):
    """Bytes that ``torch.distributed.checkpoint`` loads whatever their number.

    It would read a tensor only into one of the same size, which a blank module cannot offer. To
    everything else this is an ordinary tensor.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex
        from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

        return [WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone().as_subclass(StateBytes)


def to_bytes(tree: dict[str, Any], user_objects: Sequence[object]) -> Tensor:
    """Store a tree. The user's own objects are referred to by position, and not stored."""
    tensors: dict[str, Tensor] = {}

    def pack(value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, PLAIN):
            return value
        if isinstance(value, np.ndarray):
            return {"array": pack(torch.from_numpy(value.copy()))}
        if isinstance(value, Tensor):
            key = str(len(tensors))
            tensors[key] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
            return {"tensor": key}
        if name := stored_name(value):
            return {"record": name, "fields": {k: pack(v) for k, v in fields_of(value).items()}}
        if isinstance(value, dict):
            return {"dict": [[pack(key), pack(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            items = [pack(item) for item in value]
            return {"list": items} if isinstance(value, list) else items
        return pack_users(value)

    def pack_users(value: object) -> dict[str, Any]:
        """One of the user's objects, or a copy that its ``fit`` made, by what differs in it."""
        kin = [(i, own) for i, own in enumerate(user_objects) if type(own) is type(value)]
        for position, own in kin:
            if own is value:
                return {"user_object": position, "type": type(value).__name__}
        if not kin or not hasattr(value, "__dict__") or isinstance(value, torch.nn.Module):
            raise TypeError(
                f"a state dict cannot hold a {type(value).__name__}: it holds tensors, plain data "
                "and kernels made of them. Pickle the module instead"
            )
        position, own = min(kin, key=lambda pair: len(_changes(value, pair[1])))
        changes = pack(_changes(value, own))
        return {"user_object": position, "type": type(value).__name__, "changes": changes}

    manifest = {"version": FORMAT_VERSION} | {key: pack(value) for key, value in tree.items()}
    tensors["manifest"] = _tensor_of(json.dumps(manifest, separators=(",", ":")).encode())
    return _tensor_of(safetensors.torch.save(tensors)).as_subclass(StateBytes)


def from_bytes(stored: Tensor, user_objects: Sequence[object]) -> dict[str, Any]:
    """Rebuild what `to_bytes` was given."""
    try:
        # A script that casts every tensor to float32 or float16 leaves each byte's value intact.
        tensors = safetensors.torch.load(stored.cpu().to(torch.uint8).numpy().tobytes())
        manifest = json.loads(tensors["manifest"].numpy().tobytes())
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise ValueError(
            "this fitted state is damaged: it is a tensor of bytes, which must be copied as it is, "
            "and not averaged or quantised"
        ) from error
    if (version := manifest.pop("version")) > FORMAT_VERSION:
        raise ValueError(
            f"this state has format version {version}, but this circe_torch reads up to version "
            f"{FORMAT_VERSION}: upgrade circe_torch"
        )

    def unpack(value: Any) -> Any:
        match value:
            case list():
                return tuple(map(unpack, value))
            case {"list": items}:
                return list(map(unpack, items))
            case {"dict": pairs}:
                return dict(map(unpack, pairs))
            case {"tensor": key}:
                return tensors[key]
            case {"array": tensor}:
                return unpack(tensor).numpy()
            case {"record": name, "fields": fields}:
                return RECORDS[name](**{key: unpack(item) for key, item in fields.items()})
            case {"user_object": position, "type": kind, "changes": changes}:
                fitted = copy.copy(user_object(user_objects, position, kind))
                vars(fitted).update(unpack(changes))
                return fitted
            case {"user_object": position, "type": kind}:
                return user_object(user_objects, position, kind)
        return value

    return {key: unpack(value) for key, value in manifest.items()}


def user_object(user_objects: Sequence[object], position: int, kind: str) -> object:
    """The loading module's counterpart of an object that the stored state refers to."""
    if position >= len(user_objects):
        raise ValueError(
            f"this state was fitted with your own {kind}, which a state dict does not hold: "
            "construct the module with the same kernels before loading"
        )
    return user_objects[position]


def _changes(fitted: object, original: object) -> dict[str, Any]:
    """The attributes that only the copy has, or has anew. The user's code supplies the others."""
    before = vars(original)
    return {k: v for k, v in vars(fitted).items() if k not in before or before[k] is not v}


def _tensor_of(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
