// The extension moe_mlir._compiler.

#include "moe-c/Compiler.h"
#include "Status.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

using namespace moe::python;
using namespace nb::literals;

namespace {
struct IR {
  std::unique_ptr<MoeIR, void (*)(MoeIR *)> handle;
};
} // namespace

template <typename Work>
static void runCompiler(const Work &work) {
  check(withoutGil(work), "CompileError");
}

/// Gives `work` a callback and its context, and returns what that receives.
template <typename Work>
static nb::bytes collect(const Work &work) {
  std::string output;
  MoeBytesCallback *keep = [](void *context, const char *bytes, size_t size) {
    static_cast<std::string *>(context)->assign(bytes, size);
  };
  runCompiler([&] { return work(keep, &output); });
  return nb::bytes(output.data(), output.size());
}

template <typename Work>
static IR create(const Work &work) {
  MoeIR *ir = nullptr;
  runCompiler([&] { return work(&ir); });
  return {{ir, moeIRDestroy}};
}

static IR parse(const nb::bytes &source) {
  const char *bytes = source.c_str();
  size_t size = source.size();
  return create([&](MoeIR **out) { return moeIRParse(bytes, size, out); });
}

using Weight = std::tuple<std::string, std::string, std::vector<int64_t>>;

static IR importLayer(const char *config, const std::vector<Weight> &tensors,
                      int64_t layer, const char *stack,
                      std::optional<const char *> prefix,
                      std::optional<const char *> dtype, bool routerLogits,
                      bool asModule, bool training) {
  std::vector<MoeWeight> weights;
  weights.reserve(tensors.size());
  for (const auto &[name, type, shape] : tensors)
    weights.push_back(
        {name.c_str(), type.c_str(), int(shape.size()), shape.data()});
  MoeImport block{config,
                  weights.data(),
                  weights.size(),
                  layer,
                  stack,
                  prefix.value_or(nullptr),
                  dtype.value_or(nullptr),
                  routerLogits,
                  asModule,
                  training};
  return create([&](MoeIR **out) { return moeIRImport(&block, out); });
}

static nb::bytes print(const IR &ir, bool isGeneric) {
  return collect([&](MoeBytesCallback *keep, void *context) {
    return moeIRPrint(ir.handle.get(), isGeneric, keep, context);
  });
}

static void runPasses(const IR &ir, const char *pipeline) {
  runCompiler([&] { return moeIRRunPasses(ir.handle.get(), pipeline); });
}

static nb::bytes compile(const IR &ir, const char *target, int gpu,
                         const char *tuningPath, int output) {
  MoeCompileOptions options{target, gpu, tuningPath, MoeOutput(output)};
  return collect([&](MoeBytesCallback *keep, void *context) {
    return moeIRCompile(ir.handle.get(), &options, keep, context);
  });
}

NB_MODULE(_compiler, m) {
  nb::class_<IR>(m, "IR")
      .def("print", print)
      .def("run_passes", runPasses)
      .def("compile", compile);
  m.def("parse", parse);
  m.def("import_layer", importLayer, "config"_a, "tensors"_a, "layer"_a,
        "stack"_a, "prefix"_a.none(), "dtype"_a.none(), "router_logits"_a,
        "as_module"_a, "training"_a);
}
