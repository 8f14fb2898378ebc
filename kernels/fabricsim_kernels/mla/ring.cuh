// A place in the ring of stages. The file that includes this has defined STAGES, CHUNK_BYTES and `shared`.
#pragma once

// Every role steps through every tile, so each barrier changes phase once a lap.
struct Ring {
  uint32_t stage = 0, parity = 0;

  DEVICE uint32_t chunk(int index) const { return shared_address(shared->tiles[stage]) + index * CHUNK_BYTES; }
  DEVICE uint32_t loaded() const { return shared_address(shared->loaded + stage); }
  DEVICE uint32_t scored() const { return shared_address(shared->scored + stage); }
  DEVICE uint32_t freed() const { return shared_address(shared->freed + stage); }

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};
