// Upscales one grey camera-sized frame. Usage: example BUNDLE
#include <iostream>
#include <srdeploy/srdeploy.hpp>
#include <vector>

int main(int count, char** words) try {
  srdeploy::Upscaler upscaler(count > 1 ? words[1] : "bundle");
  const int width = 160, height = 120, scale = upscaler.scale();
  std::vector<std::uint8_t> camera(width * height * 3, 128), screen(camera.size() * scale * scale);
  upscaler.upscale({camera.data(), width, height}, {screen.data(), width * scale, height * scale});
  std::cout << "The middle pixel is " << int(screen[screen.size() / 2 + width * scale * 3 / 2]) << "\n";
} catch (const srdeploy::Error& error) {
  std::cerr << error.what() << "\n";
  return 2;
}
