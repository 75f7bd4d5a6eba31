#pragma once

#include <string>
#include <string_view>

#include <lockstep/export.h>

namespace lockstep::io {

/// Text that a terminal shows and does not obey. Control characters other than newline and tab, the
/// characters that reorder a line, and bytes that are not UTF-8 are spelled out, as in `\x1b` and
/// `\u202e`. A second call changes nothing.
LOCKSTEP_API std::string printable(std::string_view text);

}  // namespace lockstep::io
