// Driver calls that capture streams' work in a graph, and replay it.

#include "Driver/Driver.h"

using namespace moe::emulator;

MOE_DRIVER_CALL cuStreamBeginCapture_v2(void *handle, unsigned mode) {
  return serve([&](Device &device) {
    Stream &stream = device.getStream(handle);
    if (mode > Capture::Relaxed)
      fail(Status::InvalidValue, "unknown capture mode ", mode);
    if (&stream == &device.context.legacyStream)
      fail(Status::CaptureUnsupported, "the default stream cannot be captured");
    if (stream.branch.capture)
      fail(Status::IllegalState, "the stream is already being captured");
    stream.branch = {std::make_shared<Capture>(
        Capture{std::this_thread::get_id(), Capture::Mode(mode)})};
  });
}

MOE_DRIVER_CALL cuStreamIsCapturing(void *handle, int *status) {
  enum { None, Active, Invalidated };
  return serve([&](Device &device) {
    const Capture *capture = device.findStream(handle).branch.capture.get();
    required(status) = !capture                 ? None
                       : capture->isInvalidated ? Invalidated
                                                : Active;
  });
}

MOE_DRIVER_CALL cuStreamEndCapture(void *handle, void **graph) {
  return serve([&](Device &device) {
    required(graph) = nullptr;
    Branch origin = device.getStream(handle).branch;
    Capture *capture = origin.capture.get();
    if (!capture)
      fail(Status::IllegalState, "the stream is not being captured");
    if (origin.lane != 0)
      capture->invalidate(Status::CaptureUnmatched,
                          "ending it on a stream that did not begin it");
    device.forEachStream([&](Stream &stream) {
      if (stream.branch.capture == origin.capture)
        stream.branch = {};
    });
    if (capture->isInvalidated)
      throw Refusal{Status::CaptureInvalidated};
    for (const Operation &node : capture->graph)
      if (!node.work.name.empty() && !node.precedes(origin.frontier))
        fail(Status::CaptureUnjoined, "the capture ends before it has joined ",
             "the stream of ", node.work.name);
    *graph = device.context.graphs.add(std::move(capture->graph));
  });
}

MOE_DRIVER_CALL cuGraphInstantiateWithFlags(void **executable, void *graph,
                                            unsigned long long flags) {
  return serve([&](Device &device) {
    if (flags)
      fail(Status::NotSupported, "flags ", Hex{flags}, " are not emulated");
    required(executable) =
        device.context.executableGraphs.add(device.context.graphs.get(graph));
  });
}

MOE_DRIVER_CALL cuGraphLaunch(void *executable, void *stream) {
  return serve([&](Device &device) {
    device.enqueue(device.getStream(stream),
                   device.context.executableGraphs.get(executable));
  });
}

MOE_DRIVER_CALL cuGraphDestroy(void *graph) {
  return serve([&](Device &device) {
    device.context.graphs.remove(graph);
    device.driver.wakeWaiters();
  });
}

MOE_DRIVER_CALL cuGraphExecDestroy(void *executable) {
  return serve([&](Device &device) {
    device.context.executableGraphs.remove(executable);
    device.driver.wakeWaiters(); // NCCL may wait for its graphs to go.
  });
}
