"""Every operation that has a Triton kernel, under one name that the back end loads on first use."""

from kvferry.kernels.cuda.fused import delta_net, experts, launch, lora, packed, product, top_p


class Library:
    norm = staticmethod(launch.norm)
    add_and_norm = staticmethod(launch.add_and_norm)
    activate = staticmethod(launch.activate)
    multiply = staticmethod(launch.multiply)
    rotate_and_cache = staticmethod(launch.rotate_and_cache)
    sample = staticmethod(launch.sample)
    unsorted_draws = staticmethod(top_p.unsorted_draws)
    invariant_product = staticmethod(product.invariant_product)
    packed_product = staticmethod(packed.product)
    add_updates = staticmethod(lora.add_updates)
    experts = staticmethod(experts.experts)
    delta_net = staticmethod(delta_net.delta_net)
