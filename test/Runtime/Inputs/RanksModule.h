// How a test gets a say in the middle of a call of RanksModule.c.

#ifndef MOE_TEST_RUNTIME_INPUTS_RANKSMODULE_H
#define MOE_TEST_RUNTIME_INPUTS_RANKSMODULE_H

#include "moe/ModuleABI.h"

enum Moment { AtStart, AfterDispatchStarts, BeforeCombine, AtEnd };

struct Hook {
  void (*run)(const struct Hook *hook, MoeAbiCall *call, enum Moment moment);
};

#endif // MOE_TEST_RUNTIME_INPUTS_RANKSMODULE_H
