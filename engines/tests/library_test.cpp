// What only a C++ caller can see. Usage: library-test BUNDLE SCRATCH_FOLDER
#include <cstdio>
#include <cstdlib>
#include <new>

#include "plan_cache.hpp"
#include "tiler.hpp"

using namespace srdeploy;
using Bytes = std::vector<std::uint8_t>;

static thread_local long allocations = 0;
static thread_local bool counting = false;

void* operator new(std::size_t bytes) {
  allocations += counting;
  if (void* memory = std::malloc(bytes ? bytes : 1)) return memory;
  throw std::bad_alloc();
}
void* operator new(std::size_t bytes, const std::nothrow_t&) noexcept {
  allocations += counting;
  return std::malloc(bytes ? bytes : 1);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }

#define EXPECT(condition)                                           \
  if (!(condition)) {                                               \
    std::fprintf(stderr, "Line %d: %s\n", __LINE__, #condition);    \
    std::exit(1);                                                   \
  }

template <class Call>
bool refuses(Call call) {
  try {
    call();
  } catch (const Error&) {
    return true;
  }
  return false;
}

// Row padding changes no pixel, and is never written to.
void padded_rows(const char* folder, Format format) {
  Options options;
  options.format = format;
  Upscaler upscaler(folder, options);
  const bool nv12 = format == Format::nv12;
  const int width = 5 + nv12, height = 7 + nv12, s = upscaler.scale(), gap = 11;
  const int row = width * (nv12 ? 1 : 3), rows = nv12 ? height * 3 / 2 : height;
  Bytes tight(row * rows), loose((row + gap) * rows, 77);
  for (int i = 0; i < row * rows; ++i) loose[i / row * (row + gap) + i % row] = tight[i] = i * 97;
  Bytes expected(tight.size() * s * s), found((row * s + gap) * rows * s, 77);
  upscaler.upscale({tight.data(), width, height}, {expected.data(), width * s, height * s});
  upscaler.upscale({loose.data(), width, height, std::size_t(row + gap)},
                   {found.data(), width * s, height * s, std::size_t(row * s + gap)});
  for (int y = 0; y < rows * s; ++y)
    for (int x = 0; x < row * s + gap; ++x)
      EXPECT(found[y * (row * s + gap) + x] == (x < row * s ? expected[y * row * s + x] : 77));

  const Output output{expected.data(), width * s, height * s};
  EXPECT(refuses([&] { upscaler.upscale({tight.data(), width, height, 2}, output); }));
  EXPECT(refuses([&] { upscaler.upscale({tight.data(), width + 2, height}, output); }));
  EXPECT(refuses([&] { upscaler.upscale({nullptr, width, height}, output); }));
}

// The runtimes allocate as they please, so the library's own share is counted around an idle one.
void no_allocation_per_frame(const char* folder) {
  struct Idle : Stage {
    void run() override { ++runs; }
    int runs = 0;
  } stage;
  const Bundle bundle(folder, Format::rgb8);
  Tiler tiler(bundle, 64);
  const Size frame{150, 100}, large = frame * bundle.scale, window = tiler.plan(frame);
  Bytes low(window.pixels() * 3), high((window * bundle.scale).pixels() * 3);
  Bytes input(frame.pixels() * 3), output(large.pixels() * 3);
  stage.input = low.data();
  stage.output = high.data();
  counting = true;
  const auto frames = checked_frames(bundle, {input.data(), frame.width, frame.height},
                                     {output.data(), large.width, large.height});
  tiler.run(stage, frames.first, frames.second);
  counting = false;
  EXPECT(stage.runs > 1 && allocations == 0);
}

void plans_are_cached(const std::filesystem::path& folder) {
  int builds = 0;
  const auto build = [&] { return "plan " + std::to_string(++builds); };
  EXPECT(cached_plan(folder, "one GPU", build) == "plan 1");
  EXPECT(cached_plan(folder, "one GPU", build) == "plan 1");
  EXPECT(cached_plan(folder, "another GPU", build) == "plan 2");
  for (const auto& file : std::filesystem::directory_iterator(folder))
    std::filesystem::resize_file(file, file.file_size() - 1);
  EXPECT(cached_plan(folder, "one GPU", build) == "plan 3");
}

int main(int count, char** words) {
  EXPECT(count == 3);
  for (const Format format : {Format::rgb8, Format::bgr8, Format::nv12}) padded_rows(words[1], format);
  no_allocation_per_frame(words[1]);
  plans_are_cached(words[2]);
}
