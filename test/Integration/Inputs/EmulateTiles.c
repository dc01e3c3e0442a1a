// Executes AMX's bf16 instructions in a SIGILL handler, on an x86-64 CPU that
// lacks them. What makes an AMX CPU raise #UD or #GP ends the process here.

#ifdef __x86_64__

#include "Driver.h"

enum { Tiles = 8, MaxRows = 16, MaxRowBytes = 64 };

/// The 64 bytes that ldtilecfg reads.
typedef struct Configuration {
  uint8_t palette, startRow, reserved[14];
  uint16_t rowBytes[16];
  uint8_t rows[16];
} Configuration;

typedef union Row {
  uint8_t bytes[MaxRowBytes];
  uint16_t bf16[MaxRowBytes / 2];
  float f32[MaxRowBytes / 4];
} Row;

/// Palette 0 stands for no configuration.
static Configuration configuration;
static Row tiles[Tiles][MaxRows];
static int64_t products;

static void release(void) {
  configuration = (Configuration){0};
  __builtin_memset(tiles, 0, sizeof(tiles));
}

static void configure(const uint8_t *bytes) {
  release();
  require(bytes[0] <= 1, "ldtilecfg: unknown palette");
  if (bytes[0] == 0)
    return;
  __builtin_memcpy(&configuration, bytes, sizeof(configuration));
  for (unsigned i = 0; i < sizeof(configuration.reserved); ++i)
    require(!configuration.reserved[i], "ldtilecfg: a reserved byte is set");
  for (int t = 0; t < 16; ++t) {
    int rows = configuration.rows[t], rowBytes = configuration.rowBytes[t];
    require(t < Tiles || !(rows | rowBytes), "ldtilecfg: a reserved tile");
    require(rows <= MaxRows && rowBytes <= MaxRowBytes,
            "ldtilecfg: a tile is too large");
    require(!rows == !rowBytes, "ldtilecfg: only one of a tile's sizes is 0");
  }
}

static void requireTile(int t) {
  require(configuration.palette, "tiles are not configured");
  require(t < Tiles && configuration.rows[t], "a tile is not configured");
}

static void requireWords(int t) {
  requireTile(t);
  require(configuration.rowBytes[t] % 4 == 0, "a row is not of whole words");
}

static void zero(int t) {
  requireTile(t);
  __builtin_memset(tiles[t], 0, sizeof(tiles[t]));
  configuration.startRow = 0;
}

/// Bytes outside a tile's shape are 0 from its configuration on.
static void move(int t, uint8_t *memory, int64_t stride, int isLoad) {
  requireWords(t);
  require(configuration.startRow < configuration.rows[t], "a wrong start row");
  for (int row = configuration.startRow; row < configuration.rows[t]; ++row) {
    uint8_t *inside = tiles[t][row].bytes, *outside = memory + row * stride;
    __builtin_memcpy(isLoad ? inside : outside, isLoad ? outside : inside,
                     configuration.rowBytes[t]);
  }
  configuration.startRow = 0;
}

static float widen(uint16_t bf16) {
  return __builtin_bit_cast(float, (uint32_t)bf16 << 16);
}

/// Even and odd depths are summed apart, then together, then into the result.
__attribute__((target("fma"), noinline)) static void multiply(int c, int a,
                                                              int b) {
  const uint16_t *rowBytes = configuration.rowBytes;
  const uint8_t *rows = configuration.rows;
  requireWords(c), requireWords(a), requireWords(b);
  require(c != a && c != b && a != b, "tdpbf16ps: a tile is named twice");
  require(rows[c] == rows[a] && rowBytes[c] == rowBytes[b] &&
              rowBytes[a] / 4 == rows[b],
          "tdpbf16ps: the shapes disagree");
  for (int m = 0; m < rows[c]; ++m) {
    for (int n = 0; n < rowBytes[c] / 4; ++n) {
      float sums[2] = {0, 0};
      for (int k = 0; k < rows[b]; ++k)
        for (int half = 0; half < 2; ++half)
          sums[half] =
              __builtin_fmaf(widen(tiles[a][m].bf16[2 * k + half]),
                             widen(tiles[b][k].bf16[2 * n + half]), sums[half]);
      tiles[c][m].f32[n] += sums[0] + sums[1];
    }
  }
  configuration.startRow = 0;
  ++products;
}

/// The start of Linux's ucontext_t.
typedef struct Context {
  int64_t header[5], registers[16];
  uint8_t *next;
} Context;

static int64_t getRegister(const Context *context, int number) {
  static const int places[] = {13, 14, 12, 11, 15, 10, 9, 8};
  return context->registers[number < 8 ? places[number] : number - 8];
}

/// A memory operand. Tile moves take `scaledIndex` as their stride.
typedef struct Address {
  uint8_t *base;
  int64_t scaledIndex;
} Address;

/// Consumes the bytes that follow a ModRM byte.
static Address decodeAddress(Context *context, int modRM, int indexHigh,
                             int baseHigh) {
  int mode = modRM >> 6, base = modRM & 7, hasIndexByte = base == 4;
  int64_t address = 0, scaledIndex = 0;
  if (hasIndexByte) {
    int byte = *context->next++, index = indexHigh | (byte >> 3 & 7);
    base = byte & 7;
    if (index != 4)
      scaledIndex = getRegister(context, index) * (1 << (byte >> 6));
  }
  int hasBase = mode != 0 || base != 5;
  if (mode == 1) {
    address = (int64_t)(int8_t)*context->next++;
  } else if (mode == 2 || !hasBase) {
    int32_t displacement;
    __builtin_memcpy(&displacement, context->next, sizeof(displacement));
    context->next += sizeof(displacement);
    address = displacement;
  }
  if (hasBase)
    address += getRegister(context, baseHigh | base);
  else if (!hasIndexByte)
    address += (int64_t)context->next;
  return (Address){(uint8_t *)address, scaledIndex};
}

/// All are VEX.128.0F38.W0, in which the extension bits and vvvv are inverted.
static void execute(Context *context) {
  enum { NoPrefix = 0, F3 = 2, F2 = 3 };
  const char *unknown = "an illegal instruction that is not AMX's";
  const uint8_t *code = context->next;
  require(code[0] == 0xC4 && (code[1] & 0x1F) == 2 && !(code[2] & 0x84),
          unknown);
  int extensions = ~code[1], prefix = code[2] & 3, third = ~code[2] >> 3 & 15;
  int opcode = code[3], modRM = code[4], inMemory = modRM < 0xC0;
  int first = (extensions >> 4 & 8) | (modRM >> 3 & 7);
  int baseHigh = extensions >> 2 & 8, second = baseHigh | (modRM & 7);
  context->next += 5;
  Address at = {0};
  if (inMemory)
    at = decodeAddress(context, modRM, extensions >> 3 & 8, baseHigh);

  require(opcode == 0x5C || third == 0, unknown);
  if (opcode == 0x5C && prefix == F3 && !inMemory)
    multiply(first, second, third);
  else if (opcode == 0x4B && prefix >= F3 && inMemory && (modRM & 7) == 4)
    move(first, at.base, at.scaledIndex, /*isLoad=*/prefix == F2);
  else if (opcode == 0x49 && prefix == F2 && !inMemory && (modRM & 7) == 0)
    zero(first);
  else if (opcode == 0x49 && prefix == NoPrefix && inMemory && first == 0)
    configure(at.base + at.scaledIndex);
  else if (opcode == 0x49 && prefix == NoPrefix && modRM == 0xC0)
    release();
  else
    require(0, unknown);
}

static void handle(int signal, void *information, Context *context) {
  (void)signal, (void)information;
  // Tiles round to nearest and flush subnormals. Returning restores the mode.
  __builtin_ia32_ldmxcsr(0x9FC0);
  execute(context);
}

__attribute__((naked)) static void returnFromSignal(void) {
  __asm__("mov $15, %eax; syscall");
}

void enableTiles(void) {
  enum { ArchControl = 158, RequestPermission = 0x1023, TileData = 18 };
  if (callLinux(ArchControl, RequestPermission, TileData, 0, 0, 0) == 0)
    return;
  enum { SignalAction = 13, Illegal = 4, WithContextAndRestorer = 0x4000004 };
  int64_t action[] = {(int64_t)handle, WithContextAndRestorer,
                      (int64_t)returnFromSignal, /*mask=*/0};
  require(callLinux(SignalAction, Illegal, (int64_t)action, 0, 8, 0) == 0,
          "cannot handle SIGILL");
}

void requireTilesReleased(void) {
  require(!configuration.palette, "a task did not release its tiles");
}

int64_t countEmulatedProducts(void) { return products; }

#endif // __x86_64__
