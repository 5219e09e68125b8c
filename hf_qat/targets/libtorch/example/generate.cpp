// Greedy decoding with a package from `hf-qat export --target libtorch`.
//
// The package takes new token ids and the KV cache of the earlier ones. It returns the logits of the next
// token, and the cache's rows for the new ones.

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <iterator>
#include <sstream>

using Ids = std::vector<int64_t>;
using Clock = std::chrono::steady_clock;

Ids numbers(const std::string& text) {
  std::istringstream stream(text);
  Ids found(std::istream_iterator<int64_t>(stream), {});
  if (!stream.eof()) throw std::invalid_argument("Give whole numbers, not:" + text);
  return found;
}

void generate(const std::string& path, int64_t most, const Ids& prompt) {
  c10::InferenceMode no_gradients;
  torch::inductor::AOTIModelPackageLoader model(path);
  auto metadata = model.get_metadata();
  const Ids stops = numbers(metadata.at("stop_tokens"));
  const int64_t context = std::stoll(metadata.at("context")), vocabulary = std::stoll(metadata.at("vocabulary"));
  if (prompt.empty() || std::ssize(prompt) >= context)
    throw std::invalid_argument("Give from 1 to " + std::to_string(context - 1) + " token ids.");
  if (std::ranges::min(prompt) < 0 || std::ranges::max(prompt) >= vocabulary)
    throw std::invalid_argument("Token ids run from 0 to " + std::to_string(vocabulary - 1) + ".");

  most = std::clamp<int64_t>(most, 0, context - std::ssize(prompt));
  Ids shape = numbers(metadata.at("cache_row"));
  shape.insert(shape.begin(), std::ssize(prompt) + most);
  at::Tensor cache = at::empty(shape), ids = at::tensor(prompt);

  const auto start = Clock::now();
  int64_t cached = 0, written = 0;
  for (; written < most; ++written) {
    const auto outputs = model.run({ids, cache.narrow(0, 0, cached)});
    cache.narrow(0, cached, ids.size(0)).copy_(outputs[1]);
    cached += ids.size(0);
    ids = outputs[0].argmax(0, /*keepdim=*/true);
    const auto token = ids.item<int64_t>();
    if (std::ranges::count(stops, token)) break;
    std::cout << token << ' ' << std::flush;
  }
  std::cout << std::endl;
  std::cerr << written << " tokens in " << std::chrono::duration<double>(Clock::now() - start).count() << " s\n";
}

int main(int count, char** words) try {
  if (count < 4) throw std::invalid_argument("Run: generate PACKAGE MOST_NEW_TOKENS TOKEN_ID...");
  std::string prompt;
  for (int index = 3; index < count; ++index) prompt += std::string(" ") + words[index];
  generate(words[1], numbers(std::string(" ") + words[2]).at(0), numbers(prompt));
} catch (const std::exception& error) {
  const std::string message = error.what();  // a stack trace may follow its first line
  std::cerr << "error: " << message.substr(0, message.find('\n')) << '\n';
  return 1;
}
