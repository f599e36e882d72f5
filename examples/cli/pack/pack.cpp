#include <secateur/cpu/backend.hpp>

#include "pack/packed_output.hpp"
#include "report/size_report.hpp"

namespace cli {
namespace {

class pack_run {
 public:
  explicit pack_run(const pack_options& options)
      : options_(options),
        ex_({.threads = options.threads}),
        model_(options.input),
        chosen_(model_.chosen(options)),
        out_(model_.stored(), options, {.changes_tensors = true}) {}

  void run() {
    for (const packed_model::entry& tensor : chosen_) {
      // An engine that asks for one form means its weights, and wants the biases as they are.
      if (tensor.unpacked->floating_dtype() && tensor.unpacked->size() > 0 &&
          (!options_.form || tensor.unpacked->shape.size() >= 2)) {
        pack(tensor);
      }
      out_.bar().advance(static_cast<std::size_t>(tensor.packed->byte_count()),
                         tensor.unpacked->name);
    }
    out_.commit();
    if (negative_zeros_ > 0) {
      out_.note("met " + counted(negative_zeros_, "negative zero") +
                (options_.exact ? ", which --exact stores; without it they count as pruned"
                                : ", counted as pruned; those of packed tensors will unpack as +0, "
                                  "unless you pack with --exact"));
    }
    if (changed_ == 0) {
      out_.note(model_.is_packed() ? "the input is packed already"
                                   : "no tensor has zeros enough to shrink, so nothing is packed");
    }
    const std::int64_t saved = model_.stored().file_bytes() - out_.file_bytes();
    out_.count_tensors(changed_, std::ssize(model_.entries()));
    report_.print(out_, options_, model_.stored().file_bytes(),
                  (saved < 0 ? "Added " : "Saved ") + counted(std::abs(saved), "byte"),
                  {{"negative_zeros", negative_zeros_}});
  }

 private:
  void pack(const packed_model::entry& tensor) {
    const sec::io::packed_tensor& old = *tensor.packed;
    const sec::any_view<> values = values_of(ex_, tensor, buffer_);
    const std::int64_t zeros = count_zeros(ex_, sec::view_of(values, {values.size()}));
    const std::int64_t negative = zeros > 0 ? count_negative_zeros(values) : 0;
    negative_zeros_ += negative;

    using enum stored_form;
    const packing how{options_.form
                          ? std::vector{*options_.form}
                          : std::vector{old.grid() ? codes : dense, two_of_four, bitmask, csr},
                      values.size() - zeros + (options_.exact ? negative : 0), options_.exact};
    const std::optional<stored_size> packed =
        old.grid() ? write_smallest(ex_, out_, *tensor.unpacked, old.quantized(ex_), how)
                   : write_smallest(ex_, out_, *tensor.unpacked, values, how);
    if (!packed && old.form() != dense) {
      write_unpacked(ex_, out_, tensor);
    }
    const auto [form, bytes] =
        packed.value_or(stored_size{dense, values.size() * size_of(values.dtype())});
    changed_ += form != old.form() || bytes != old.byte_count() ? 1 : 0;

    nlohmann::ordered_json figures = describe(form, old.grid());
    figures.update({{"zeros", zeros},
                    {"negative_zeros", negative},
                    {"sparsity", share_of(zeros, values.size())}});
    report_.add(*tensor.unpacked, form_text(form, old.grid()), old.byte_count(), bytes, figures);
  }

  const pack_options& options_;
  sec::cpu ex_;
  packed_model model_;
  std::vector<packed_model::entry> chosen_;
  rewrite out_;
  size_report report_;
  std::vector<std::byte> buffer_;
  std::int64_t changed_ = 0;
  std::int64_t negative_zeros_ = 0;
};

}  // namespace

void run(const pack_options& options) { pack_run(options).run(); }

void run(const unpack_options& options) {
  sec::cpu ex({.threads = options.threads});
  const packed_model model(options.input);
  std::vector<packed_model::entry> chosen = model.chosen(options);
  std::erase_if(chosen, [](const auto& one) { return one.packed->form() == stored_form::dense; });
  rewrite out(model.stored(), options, {.changes_tensors = true});
  size_report report;
  std::int64_t weights = 0;
  for (const packed_model::entry& tensor : chosen) {
    const sec::io::packed_tensor& old = *tensor.packed;
    write_unpacked(ex, out, tensor);
    weights += old.size();
    report.add(*tensor.unpacked, form_text(old.form(), old.grid()), old.byte_count(),
               old.size() * size_of(old.floating_dtype().value()),
               describe(old.form(), old.grid()));
  }
  out.commit();
  if (!model.is_packed()) {
    out.note("the input is not packed, so the output is a copy");
  }
  out.count_tensors(std::ssize(chosen), std::ssize(model.entries()));
  report.print(out, options, model.stored().file_bytes(), "Unpacked " + counted(weights, "weight"));
}

}  // namespace cli
