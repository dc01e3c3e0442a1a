// Takes a module from text to a result in C, and checks the refusals.

#include "moe-c/Compiler.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char text[] =
    "func.func @negate(%x: tensor<?x2xf32>) -> tensor<?x2xf32> {\n"
    "  %y = arith.negf %x : tensor<?x2xf32>\n"
    "  return %y : tensor<?x2xf32>\n"
    "}\n";

/// A `cause` of NULL expects success.
static void expect(MoeStatus status, const char *cause) {
  const char *message = moeStatusGetMessage(status);
  if (moeStatusGetCode(status) != (cause ? MoeInvalidArgument : MoeOk) ||
      (cause && !strstr(message, cause))) {
    fprintf(stderr, "expected '%s', but got '%s'\n", cause ? cause : "",
            message);
    exit(1);
  }
  moeStatusDestroy(status);
}

static void load(void *module, const char *bytes, size_t size) {
  expect(moeModuleLoadFromMemory(bytes, size, (MoeModule **)module), NULL);
}

static void checkRefusals(MoeIR *ir) {
  MoeIR *none = ir;
  expect(moeIRParse(text, 20, &none), "<input>:1:");
  if (none)
    exit(1);
  expect(moeIRParse(NULL, 0, &none), "'bytes' is null");
  expect(moeIRParse(text, strlen(text), NULL), "'out' is null");
  expect(moeIRImport(NULL, &none), "'block' is null");
  expect(moeIRImport(&(MoeImport){0}, &none), "'config' is null");
  expect(moeIRImport(&(MoeImport){"{}", &(MoeWeight){0}, 1}, &none),
         "lacks a name");
  expect(moeIRPrint(ir, 0, NULL, NULL), "'receive' is null");
  expect(moeIRRunPasses(NULL, ""), "'ir' is null");
  expect(moeIRCompile(ir, NULL, load, NULL), "'options' is null");
  expect(moeIRCompile(ir, &(MoeCompileOptions){.tuningPath = "/no/such.json"},
                      load, NULL),
         "/no/such.json");
}

int main(void) {
  MoeIR *ir;
  MoeModule *module;
  const MoeFunction *function;
  expect(moeIRParse(text, strlen(text), &ir), NULL);
  checkRefusals(ir);
  expect(moeIRRunPasses(ir, "canonicalize"), NULL);
  expect(moeIRCompile(ir, &(MoeCompileOptions){0}, load, (void *)&module),
         NULL);
  moeIRDestroy(ir);

  float x[] = {1, -2}, y[2];
  DLTensor argument = {x, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, (int64_t[]){1, 2}};
  DLTensor result = argument;
  result.data = y;
  _Alignas(MOE_BUFFER_ALIGNMENT) char workspace[4096];
  MoeCall call = {&argument, 1, &result, 1, workspace, sizeof(workspace), 1};
  expect(moeModuleFindFunction(module, NULL, &function), NULL);
  expect(moeFunctionRun(function, &call), NULL);
  moeModuleDestroy(module);
  return !(y[0] == -1 && y[1] == 2);
}
