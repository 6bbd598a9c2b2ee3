"""What a KV connector does decides which trees and which CUDA graphs can run beside it.

vLLM lets a connector save once the step and its drafter have run. The accepted path is in place by
then, so the connector sees the cache of a chain. One path is a chain at all times.

Uses vllm.distributed.kv_transfer.kv_connector.v1.base.KVConnectorBase_V1
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# These call nothing from inside the layers, and are known to take a tree's recurrent states.
_OFFLOADING = (None, "OffloadingConnector", "SimpleCPUOffloadConnector")


def has_connector(config: VllmConfig) -> bool:
    """vLLM's own offloading does not count. Any other connector may act from inside a layer."""
    cache, transfer = config.cache_config, config.kv_transfer_config
    if cache.kv_offloading_size is not None:  # which becomes a connector only after graft's check
        return bool(cache.kv_offloading_backend != "native")
    return transfer is not None and (
        transfer.kv_connector not in _OFFLOADING or bool(transfer.kv_connector_module_path)
    )


def saves_by_layer(config: VllmConfig) -> bool:
    """Such a connector reads KV during the forward pass, and so asks vLLM for graphs in pieces."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    transfer = config.kv_transfer_config
    if not (has_connector(config) and transfer and transfer.is_kv_transfer_instance):
        return False
    connector = KVConnectorFactory.get_connector_class(transfer)
    return bool(connector.requires_piecewise_for_cudagraph(transfer.kv_connector_extra_config))
