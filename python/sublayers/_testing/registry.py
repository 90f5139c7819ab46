"""Every function's OpInfo, by the function's name."""

from .opinfos import experts, glu, lora_gate, rel_attention, spatial_gate, token_mix

OPINFOS = {
    opinfo.name: opinfo
    for module in (glu, lora_gate, experts, token_mix, spatial_gate, rel_attention)
    for opinfo in module.OPINFOS
}
