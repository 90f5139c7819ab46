#include <exception>

#include "launch.cuh"
#include "params.h"

namespace sublayers {

namespace {
__global__ void probe_kernel(int) {}
}  // namespace

std::string probe(int device) {
  try {
    check_runnable(probe_kernel, device);
    return "";
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace sublayers
