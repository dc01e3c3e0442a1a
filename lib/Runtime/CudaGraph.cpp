// Captures and replays CUDA graphs.

#include "CudaGraph.h"
#include "Communicator.h"
#include "NcclTransport.h"

#include <utility>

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

MoeGraph::MoeGraph(const CudaDevice &device, MoeCommunicator *communicator,
                   std::string_view name,
                   const std::function<void(void *)> &enqueue)
    : device(device), communicator(communicator),
      label(concat("the exchanges in a graph of function '", name, "'")) {
  const cuda::Driver &driver = cuda::getDriver();
  driver.instantiateGraph.require(); // The newest of the functions on graphs.
  CudaDevice::Scope scope(device);
  MoeTraffic before = communicator ? communicator->info.payload : MoeTraffic{};
  CudaDevice::Resource graph = capture(device, enqueue);
  if (communicator) {
    MoeTraffic after = std::exchange(communicator->info.payload, before);
    payload = {after.bytes - before.bytes, after.messages - before.messages};
  }
  cuda::Handle created;
  driver.instantiateGraph(&created, graph.get(), /*flags=*/0);
  instance = device.own(created, driver.destroyInstance);
}

void MoeGraph::launch(void *stream) const {
  CudaDevice::Scope scope(device);
  if (!communicator)
    return cuda::getDriver().launchInstance(instance.get(), stream);
  communicator->connection.use([&](Transport &transport) {
    cuda::getDriver().launchInstance(instance.get(), stream);
    static_cast<NcclTransport &>(transport).watch(label, stream);
  });
  communicator->info.payload.bytes += payload.bytes;
  communicator->info.payload.messages += payload.messages;
}
