// Captures and replays CUDA graphs.

#include "CudaGraph.h"

using namespace moe::runtime;

static CudaDevice::Resource
capture(const CudaDevice &device, const std::function<void(void *)> &enqueue) {
  const cuda::Driver &driver = cuda::getDriver();
  // The default stream cannot be captured.
  cuda::Handle stream, graph = nullptr;
  driver.createStream(&stream, cuda::StreamNonBlocking);
  CudaDevice::Resource ownedStream = device.own(stream, driver.destroyStream);
  driver.beginCapture(stream, cuda::CaptureThreadLocal);
  try {
    enqueue(stream);
  } catch (...) {
    // Until the capture ends, the driver refuses this thread most calls.
    if (driver.endCapture.unchecked(stream, &graph) == cuda::Success)
      driver.destroyGraph.unchecked(graph);
    throw;
  }
  driver.endCapture(stream, &graph);
  return device.own(graph, driver.destroyGraph);
}

MoeGraph::MoeGraph(const CudaDevice &device,
                   const std::function<void(void *)> &enqueue)
    : device(device) {
  const cuda::Driver &driver = cuda::getDriver();
  driver.instantiateGraph.require(); // The newest of the functions on graphs.
  CudaDevice::Scope scope(device);
  cuda::Handle created;
  driver.instantiateGraph(&created, capture(device, enqueue).get(),
                          /*flags=*/0);
  instance = device.own(created, driver.destroyInstance);
}

void MoeGraph::launch(void *stream) const {
  CudaDevice::Scope scope(device);
  cuda::getDriver().launchInstance(instance.get(), stream);
}
