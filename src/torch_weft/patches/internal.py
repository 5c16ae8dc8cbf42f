"""Declares the changes that `internals` makes on request. It is a layer below the registry."""

from torch_weft.internals import cache_names, distributed_names, interop_names
from torch_weft.patches import registry

registry.each_time(
    "torch.compiler: the flags of `is_compiling` and `is_exporting`",
    "They are set until the call returns, so that libraries skip their shortcuts that read values.",
    when="torch_weft.export()",
)(interop_names.announcing_export)

registry.each_time(
    "jax: the factory of the CPU's backend",
    "JAX has no setting for where Gloo listens: it takes whatever the host's name resolves to.",
    when='init_process_group("weft")',
)(distributed_names.bind_cpu_collectives)

registry.each_time(
    "jax: its caches of traces",
    "They are emptied, because JAX keeps a trace of each function for every shape, without limit.",
    when="many operators have been compiled",
)(cache_names.clear_traces)
