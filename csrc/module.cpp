// `sublayers._C`. All bindings are one translation unit, since pybind11 takes seconds to compile in each.
#include "common/bindings.h"
#include "glu/params.h"
#include "rel_attention/params.h"
#include "token_mix/params.h"

PYBIND11_MODULE(_C, module) {
  using namespace sublayers;
  module.attr("device_type") = SUBLAYERS_DEVICE_TYPE;
  module.attr("cuda_version") = SUBLAYERS_CUDA_VERSION;
  module.attr("architectures") = SUBLAYERS_ARCHITECTURES;
  module.attr("layouts") = pybind11::dict();  // of each launcher's parameters; a test compares Python's
  module.def("probe", &probe);
  bind_launcher(module, "glu", glu);
  bind_launcher(module, "glu_ffn_decode", glu_ffn_decode);
  bind_launcher(module, "rel_attention_mask_bounds", rel_attention_mask_bounds);
  bind_launcher(module, "rel_attention_fwd", rel_attention_fwd);
  bind_launcher(module, "rel_attention_bwd", rel_attention_bwd);
  bind_launcher(module, "pack_token_weight", pack_token_weight);
  bind_launcher(module, "token_matmul", token_matmul);
  bind_launcher(module, "pack_token_mlp", pack_token_mlp);
  bind_launcher(module, "token_mlp", token_mlp);
  bind_launcher(module, "token_hidden_backward", token_hidden_backward);
  bind_launcher(module, "spatial_gate", spatial_gate);
  bind_launcher(module, "token_weight_grad", token_weight_grad);
  bind_launcher(module, "token_bias_grad", token_bias_grad);
  bind_launcher(module, "token_norm", token_norm);
  bind_launcher(module, "token_norm_backward", token_norm_backward);
  bind_launcher(module, "token_reduce_partials", token_reduce_partials);
}
