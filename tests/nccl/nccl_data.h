// What the ranks of nccl_ranks.cpp send, and the check of what they get.
//
// Any rank can work out any other's input, so a result is checked with no help from the network.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>
#include <string>
#include <vector>

#include "nccl_operations.h"

class Data {
 public:
  // `name` is a kind of data or the folder of a dump, as README.md describes them.
  explicit Data(const std::string& name) {
    if (name == "random") {
      // Sums of unsigned words wrap. So they are exact in any order, and as random as their terms,
      // which matters because half of an all-reduce's traffic is sums.
      source = kRandom, element = kUint32;
    } else if (name == "integers") {
      source = kIntegers, element = kFloat32;
    } else if (name == "bf16" || name == "bf16-in-fp32") {
      source = kGaussian, element = name == "bf16" ? kBfloat16 : kFloat32;
      drawGaussians();
    } else {
      source = kDump;
      readDump(name);
    }
  }

  Element type() const { return element; }

  // Writes `count` of a rank's inputs, from its element `first`. Each `salt` gives other ones.
  void fill(void* buffer, size_t first, size_t count, int rank, uint32_t salt) const {
    Block words;
    for (size_t done = 0; done < count; done += kBlock) {
      words.resize(std::min(kBlock, count - done));
      generate(words, rank, first + done, salt);
      store(words, buffer, done);
    }
  }

  // Whether `buffer`, which holds just that part of the results, is right. If not, it says where.
  bool check(const void* buffer, const Expected& part, int rank, uint32_t salt) const {
    Block got, expected;
    std::vector<Block> terms(part.to - part.from);
    for (size_t done = 0; done < part.count; done += kBlock) {
      size_t count = std::min(kBlock, part.count - done);
      got.resize(count);
      load(got, buffer, done);
      for (int r = part.from; r < part.to; r++) {
        terms[r - part.from].resize(count);
        generate(terms[r - part.from], r, part.first + done, salt);
      }
      expected = terms[0];
      for (size_t term = 1; term < terms.size(); term++) add(expected, terms[term]);
      if (got == expected) continue;
      for (size_t i = 0; i < count; i++) {
        if (got[i] == expected[i] || isSumInAnotherOrder(got[i], terms, i)) continue;
        fprintf(stderr, "WRONG: rank %d element %zu is %08x, not %08x\n", rank, part.at + done + i,
                got[i], expected[i]);
        return false;
      }
    }
    return true;
  }

 private:
  // An element in each word. A bf16 is in the upper half, where it reads as a float.
  using Block = std::vector<uint32_t>;
  static constexpr size_t kBlock = 4096;

  enum Source { kRandom, kIntegers, kGaussian, kDump } source;
  Element element;
  // One for each value of a hash's upper half.
  Block gaussians;
  // One for each rank that wrote the dump.
  std::vector<Block> tensors;

  static float toFloat(uint32_t word) {
    float value;
    memcpy(&value, &word, sizeof value);
    return value;
  }

  static uint32_t toWord(float value) {
    uint32_t word;
    memcpy(&word, &value, sizeof word);
    return word;
  }

  // To nearest, and to even on a tie, as the GPU does.
  static uint32_t roundToBfloat16(uint32_t word) {
    return (word + 0x7fff + (word >> 16 & 1)) & 0xffff0000;
  }

  // MurmurHash3's finaliser. No part of its output repeats, which would hide a misplaced chunk.
  static uint32_t hash(uint32_t x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
  }

  void drawGaussians() {
    std::mt19937 generator;
    // The spread that GPT-2's weights start with.
    std::normal_distribution<float> weight(0, 0.02f);
    gaussians.resize(1 << 16);
    for (uint32_t& word : gaussians) word = roundToBfloat16(toWord(weight(generator)));
  }

  void readDump(const std::filesystem::path& folder) {
    bool isBfloat16 = std::filesystem::exists(folder / "0.bf16");
    element = isBfloat16 ? kBfloat16 : kFloat32;
    for (;;) {
      auto path = folder / (std::to_string(tensors.size()) + (isBfloat16 ? ".bf16" : ".fp32"));
      if (!std::filesystem::exists(path)) break;
      std::vector<char> bytes(std::filesystem::file_size(path));
      CHECK(!std::ifstream(path, std::ios::binary).read(bytes.data(), bytes.size()));
      CHECK(bytes.size() < element.bytes);
      load(tensors.emplace_back(bytes.size() / element.bytes), bytes.data(), 0);
    }
    if (tensors.empty()) {
      fprintf(stderr, "RANK_DATA=%s is neither a kind of data nor a dump\n", folder.c_str());
      _exit(2);
    }
  }

  // A rank's inputs from its element `first`.
  void generate(Block& words, int rank, size_t first, uint32_t salt) const {
    if (source == kDump) return copyFromDump(words, rank, first, salt);
    uint32_t key = hash(salt << 8 ^ rank), index = first;
    for (uint32_t& word : words) word = hash(index++ ^ key);
    if (source == kIntegers)
      for (uint32_t& word : words) word = toWord(int(word >> 22));
    if (source == kGaussian)
      for (uint32_t& word : words) word = gaussians[word >> 16];
  }

  // The tensor repeats if it is too short. Ranks start at the same element, so that a sum is of one
  // weight's gradients, but a rank that must borrow another's tensor starts elsewhere.
  void copyFromDump(Block& words, int rank, size_t first, uint32_t salt) const {
    const Block& tensor = tensors[rank % tensors.size()];
    size_t at = (first + salt * 7919ull + rank / tensors.size() * 1000003) % tensor.size();
    for (uint32_t& word : words) {
      word = tensor[at];
      if (++at == tensor.size()) at = 0;
    }
  }

  void add(Block& sums, const Block& terms) const {
    if (element == kUint32) {
      for (size_t i = 0; i < sums.size(); i++) sums[i] += terms[i];
      return;
    }
    for (size_t i = 0; i < sums.size(); i++) sums[i] = toWord(toFloat(sums[i]) + toFloat(terms[i]));
    if (element == kBfloat16)
      for (uint32_t& sum : sums) sum = roundToBfloat16(sum);
  }

  // Three or more real numbers round differently in each order, and NCCL chooses the order. Each
  // addition errs by at most half a unit in the last place of the sum of the magnitudes.
  bool isSumInAnotherOrder(uint32_t got, const std::vector<Block>& terms, size_t i) const {
    if (source == kRandom || source == kIntegers || terms.size() < 3) return false;
    double sum = 0, magnitude = 0, roundoff = element == kBfloat16 ? 0x1p-8 : 0x1p-24;
    for (const Block& term : terms) {
      sum += toFloat(term[i]);
      magnitude += std::fabs(toFloat(term[i]));
    }
    return std::fabs(toFloat(got) - sum) <= terms.size() * roundoff * magnitude;
  }

  void store(const Block& words, void* buffer, size_t at) const {
    if (element == kBfloat16)
      for (uint32_t word : words) static_cast<uint16_t*>(buffer)[at++] = word >> 16;
    else
      memcpy(static_cast<uint32_t*>(buffer) + at, words.data(), words.size() * 4);
  }

  void load(Block& words, const void* buffer, size_t at) const {
    if (element == kBfloat16)
      for (uint32_t& word : words) word = uint32_t(static_cast<const uint16_t*>(buffer)[at++]) << 16;
    else
      memcpy(words.data(), static_cast<const uint32_t*>(buffer) + at, words.size() * 4);
  }
};
