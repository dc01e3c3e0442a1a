// What the freestanding driver and the emulation of AMX give each other.

#ifndef MOE_TEST_INTEGRATION_DRIVER_H
#define MOE_TEST_INTEGRATION_DRIVER_H

#include <stdint.h>

int64_t callLinux(int64_t number, int64_t a, int64_t b, int64_t c, int64_t d,
                  int64_t e);

/// Unless `condition` holds, prints `message` and exits with status 1.
void require(int condition, const char *message);

/// These do nothing unless EmulateTiles.c is linked in.
void enableTiles(void);
void requireTilesReleased(void);
int64_t countEmulatedProducts(void);

#endif // MOE_TEST_INTEGRATION_DRIVER_H
