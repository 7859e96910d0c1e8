#include <openvino/openvino.hpp>

#include "session.hpp"

namespace srdeploy {
namespace {

class OpenVinoSession final : public Session {
 public:
  explicit OpenVinoSession(const Bundle& bundle)
      : bundle_(bundle), model_(core_.read_model(bundle.read(bundle.graph), ov::Tensor())) {}

  // Compiling for the one size in use is faster than keeping the shapes dynamic.
  void resize(Size window) override {
    const auto model = model_->clone();
    const Shape shape = tensor_shape(bundle_.format, window);
    model->reshape(ov::PartialShape(ov::Shape(shape.begin(), shape.end())));
    // Left alone, OpenVINO computes in BF16 or FP16 on CPUs that have them.
    request_ = core_.compile_model(model, "CPU", ov::hint::inference_precision(ov::element::f32))
                   .create_infer_request();
    if (request_.get_output_tensor().get_byte_size() !=
        frame_bytes(bundle_.format, window * bundle_.scale))
      throw Error("The graph does not have the manifest's scale. Make the bundle anew.");
    input = request_.get_input_tensor().data<std::uint8_t>();
    output = request_.get_output_tensor().data<std::uint8_t>();
  }

  void run() override { request_.infer(); }

 private:
  const Bundle& bundle_;
  ov::Core core_;
  std::shared_ptr<ov::Model> model_;
  ov::InferRequest request_;
};

}  // namespace

std::unique_ptr<Session> open_openvino(const Bundle& bundle) {
  return std::make_unique<OpenVinoSession>(bundle);
}

}  // namespace srdeploy
