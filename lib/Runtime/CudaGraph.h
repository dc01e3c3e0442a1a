// Work that was captured as a CUDA graph, ready to be replayed.

#ifndef MOE_RUNTIME_CUDAGRAPH_H
#define MOE_RUNTIME_CUDAGRAPH_H

#include "CudaDevice.h"

struct MoeGraph {
  /// Captures what `enqueue` puts on the stream that it is given.
  MoeGraph(const moe::runtime::CudaDevice &device,
           const std::function<void(void *stream)> &enqueue);

  void launch(void *stream) const;

private:
  const moe::runtime::CudaDevice &device;
  moe::runtime::CudaDevice::Resource instance;
};

#endif // MOE_RUNTIME_CUDAGRAPH_H
