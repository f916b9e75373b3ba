// The rotated formats: unsigned levels of 12, 8 or 4 bits, for inputs that rotation.h has mixed.
//
// A step is 8 inputs, stored in kLines lines. decode(at, emit) calls emit(word, levels) with each
// of its kWords words, for one vector of outputs: pairs of 16 bits, or fours of bytes.
#pragma once

#include "check.h"
#include "kernels/rotation.h"

namespace selfright::SELFRIGHT_ISA {

constexpr int kStepInputs = 8;

// Whether many rows take some of their products by Winograd's identity: see winograd_tile.h.
#ifdef SELFRIGHT_SPARE_ADDERS
constexpr bool kWinograd = true;
#else
constexpr bool kWinograd = false;
#endif

constexpr int kRun = 256;  // the most inputs that are multiplied at a time
// Winograd's tile unpacks two panels, which must fit the first-level cache beside the next run.
constexpr int run_inputs(int weight_bits) {
  return kWinograd && weight_bits == 12 ? kRun / 2 : kRun;
}

// Three words keep their levels in the low 12 bits of each half. Their top nibbles carry the
// fourth, mixed with what the shifts bring along, which spares the masks.
struct Twelves {
  using Level = int16_t;  // of an activation
  static constexpr int kBits = 12, kZero = 2048, kLines = 3, kWords = 4;
  // Inputs that share an activation scale and an integer sum.
  static constexpr int kBlock = run_inputs(kBits);
  // An activation's highest level. Winograd's tile adds a weight to it, in 16 bits.
  static constexpr int kTop = kWinograd ? 0x7FFF - 0xFFF : 0x7FFF;
  static constexpr int kLift = 0;  // added to the levels of each step's first word

  template <class Emit>
  static INLINE void decode(const std::byte* at, Emit emit) {
    U16 last = {};
    UNROLL for (int word = 0; word < kLines; ++word) {
      const U16 stored = load<U16>(at + word * kPanelLine);
      emit(word, U8(stored & 0xFFF));
      last ^= stored >> (12 - 4 * word);
    }
    emit(kLines, U8(last));
  }

  template <class Word, class Put>
  static INLINE void encode(Word word, Put put) {
    const U16 last = U16(word(3));
    const U16 c = U16(word(2)) | (last >> 8) << 12;
    const U16 b = U16(word(1)) | ((last ^ c >> 4) >> 4) << 12;
    const U16 a = U16(word(0)) | (last ^ c >> 4 ^ b >> 8) << 12;
    for (const U16 stored : {a, b, c}) put(U32(stored));
  }
};

struct Bytes {
  using Level = int8_t;
  static constexpr int kBits = 8, kZero = 128 - kByteShift, kLines = 2, kWords = 2;
  static constexpr int kTop = 127, kLift = 0;
#ifdef SELFRIGHT_PAIRED_BYTES
  static constexpr int kBlock = kRotation;  // finer scales make up for the bound on pairs
#else
  static constexpr int kBlock = kRun;
#endif

  template <class Emit>
  static INLINE void decode(const std::byte* at, Emit emit) {
    UNROLL for (int word = 0; word < kWords; ++word) {
      emit(word, load<U8>(at + word * kPanelLine) ^ uint8_t(kByteShift));
    }
  }
};

struct Nibbles {
  using Level = int8_t;
  static constexpr int kBits = 4, kZero = 8, kLines = 1, kWords = 2;
  static constexpr int kBlock = kRotation;
  // An activation plus a level must fit a signed byte, and plus a lifted level an unsigned one.
  static constexpr int kTop = kWinograd ? 112 : 127, kLift = kWinograd ? kTop : 0;

  template <class Emit>
  static INLINE void decode(const std::byte* at, Emit emit) {
    const U16 stored = load<U16>(at);
    emit(0, U8((stored & 0x0F0F) | uint16_t(0x0101 * kLift)));
    emit(1, U8(stored >> 4 & 0x0F0F));
  }
};

// Bytes have no room for an activation to be added.
template <class Weights>
constexpr bool kByWinograd = kWinograd && Weights::kBits != 8;

// Nibbles have float16 scales before each block; the others have float32 scales before the panel.
template <class Weights>
constexpr int kBlockScaleBytes = Weights::kBits == 4 ? kPanelLine / 2 : 0;
template <class Weights>
constexpr int kPanelScaleBytes = Weights::kBits == 4 ? 0 : kPanelLine;

template <class Weights>
constexpr size_t stored_bytes(int inputs) {
  return inputs / kStepInputs * Weights::kLines * kPanelLine +
         inputs / kRotation * kBlockScaleBytes<Weights>;
}

template <class Body>
INLINE void with_rotated(const Layout& layout, Body body) {
  if (layout.format == Format::rotated8) return body(Bytes());
  if (layout.format == Format::rotated4) return body(Nibbles());
#ifdef SELFRIGHT_PAIR_DOTS
  body(Twelves());
#else
  check(false, "this instruction set has no kernel for 12-bit weights");
#endif
}

// Writes one output's layout.depth weights, as they were before the rotation.
inline void read_rotated_output(const Layout& layout, const std::byte* panel, int output,
                                float* out) {
  with_rotated(layout, [&]<class Weights>(Weights) {
    using Level = typename Weights::Level;
    const int v = output / kLanes, lane = output % kLanes;
    const std::byte* at = panel + kPanelScaleBytes<Weights>;
    for (int k = 0; k < layout.depth; k += kRotation) {
      const F32 scales = kBlockScaleBytes<Weights> ? load_halves(at + v * kVectorBytes / 2)
                                                   : load(panel + v * kVectorBytes);
      at += kBlockScaleBytes<Weights>;
      std::conditional_t<kByteShift != 0, Level, std::make_unsigned_t<Level>> levels[kRotation];
      for (int i = 0; i < kRotation; i += kStepInputs, at += Weights::kLines * kPanelLine) {
        Weights::decode(at + v * kVectorBytes, [&](int word, U8 words) INLINED {
          store(levels + i + word * 4 / sizeof(Level), U32(words)[lane]);
        });
      }
      float values[kRotation];
      for (int i = 0; i < kRotation; ++i) {
        const int zero = Weights::kZero + (i % kStepInputs < 4 ? Weights::kLift : 0);
        values[i] = float(levels[i] - zero) * scales[lane];
      }
      F32 block[kRotationVectors];
      std::memcpy(block, values, sizeof block);
      rotate_back(block);
      std::memcpy(out + k, block, sizeof block);
    }
  });
}

}  // namespace selfright::SELFRIGHT_ISA
