#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include <secateur/io/stored_tensor.hpp>

namespace cli {

using secateur::io::printable;

/// As `tensor "fc.weight"`.
std::string named(const std::string& tensor);

/// The number of code points.
std::size_t display_width(std::string_view text);

/// As "50.0%", or "-" for NaN. Only 0 and 1 themselves print as 0.0% and 100.0%.
std::string percent(double share);

/// As "11,689,512".
std::string grouped(std::int64_t count);

/// As "1 tensor" or "21 tensors".
std::string counted(std::int64_t count, const std::string& noun);

/// As "a, b and c". A long list ends with "and 7 more".
std::string listed(const std::vector<std::string>& names);

using table = std::vector<std::vector<std::string>>;

/// The first `text_columns` columns are aligned left, the others right.
void print(std::ostream& out, const table& rows, std::size_t text_columns);

/// The same for rows that are made as they are needed, each twice. The last `trailing` columns are
/// aligned left too.
void print(std::ostream& out, std::size_t count,
           const std::function<std::vector<std::string>(std::size_t)>& row_at,
           std::size_t text_columns, std::size_t trailing);

}  // namespace cli
