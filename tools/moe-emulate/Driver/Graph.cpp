// Driver calls that capture a stream's work in a graph, and replay it.

#include "Driver/Device.h"

#include <utility>

using namespace moe::emulator;

MOE_DRIVER_CALL cuStreamBeginCapture_v2(void *handle, unsigned mode) {
  return serve(Needs::Context, [&](Device &device) {
    Stream &stream = device.getStream(handle);
    if (mode > Capture::Relaxed)
      fail(Status::InvalidValue, "unknown capture mode ", mode);
    if (&stream == &device.context.legacyStream)
      fail(Status::CaptureUnsupported, "the default stream cannot be captured");
    if (stream.capture)
      fail(Status::IllegalState, "the stream is already being captured");
    stream.capture = {{}, std::this_thread::get_id(), Capture::Mode(mode)};
  });
}

MOE_DRIVER_CALL cuStreamIsCapturing(void *handle, int *status) {
  enum { None, Active, Invalidated };
  return serve(Needs::Context, [&](Device &device) {
    const std::optional<Capture> &capture = device.getStream(handle).capture;
    required(status) = !capture                 ? None
                       : capture->isInvalidated ? Invalidated
                                                : Active;
  });
}

MOE_DRIVER_CALL cuStreamEndCapture(void *handle, void **graph) {
  return serve(Needs::Context, [&](Device &device) {
    required(graph) = nullptr;
    std::optional<Capture> capture =
        std::exchange(device.getStream(handle).capture, std::nullopt);
    if (!capture)
      fail(Status::IllegalState, "the stream is not being captured");
    if (capture->isInvalidated)
      throw Refusal{Status::CaptureInvalidated};
    *graph = device.context.graphs.add(std::move(capture->graph));
  });
}

MOE_DRIVER_CALL cuGraphInstantiateWithFlags(void **executable, void *graph,
                                            unsigned long long flags) {
  return serve(Needs::Context, [&](Device &device) {
    if (flags)
      fail(Status::NotSupported, "flags ", Hex{flags}, " are not emulated");
    required(executable) =
        device.context.executableGraphs.add(device.context.graphs.get(graph));
  });
}

MOE_DRIVER_CALL cuGraphLaunch(void *executable, void *stream) {
  return serve(Needs::Context, [&](Device &device) {
    Graph graph = device.context.executableGraphs.get(executable);
    device.enqueue(stream, [graph](Device &device, Stream &on) {
      device.trace("graph ", graph.size());
      // Kernels overlap only within the graph.
      on.running.clear();
      for (const Work &work : graph)
        if (device.context.stickyError == Status::Success)
          work(device, on);
      on.running.clear();
    });
  });
}

MOE_DRIVER_CALL cuGraphDestroy(void *graph) {
  return serve(Needs::Context,
               [&](Device &device) { device.context.graphs.remove(graph); });
}

MOE_DRIVER_CALL cuGraphExecDestroy(void *executable) {
  return serve(Needs::Context, [&](Device &device) {
    device.context.executableGraphs.remove(executable);
  });
}
