// Work that was captured as a CUDA graph, ready to be replayed.

#ifndef MOE_RUNTIME_CUDAGRAPH_H
#define MOE_RUNTIME_CUDAGRAPH_H

#include "CudaDevice.h"
#include "moe-c/Communicator.h"

struct MoeGraph {
  /// Captures what `enqueue` puts on the stream that it is given.
  /// `communicator` is null unless that has collectives, which `name` stands
  /// for.
  MoeGraph(const moe::runtime::CudaDevice &device,
           MoeCommunicator *communicator, std::string_view name,
           const std::function<void(void *stream)> &enqueue);

  void launch(void *stream) const;

private:
  const moe::runtime::CudaDevice &device;
  MoeCommunicator *communicator;
  std::string label;
  /// What each launch sends.
  MoeTraffic payload{};
  moe::runtime::CudaDevice::Resource instance;
};

#endif // MOE_RUNTIME_CUDAGRAPH_H
