#pragma once

#include <lockstep/trainer/config.h>
#include <lockstep/trainer/config/entries.h>

namespace lockstep::trainer {

using detail::Declaration;

/// Whether the entry is that key's, or a member of its map.
bool belongs(const Entry& entry, const Declaration& key);

/// Whether it is a scalar, a list or a map, as the key's variable is.
bool has_form_of(const Entry& entry, const Declaration& key);

/// Gives the key's variable the entry's value. Throws BadValue.
void assign(const Declaration& key, const Entry& entry);

/// The variable's value as text. Checkpoints store it, so its spelling is part of their format.
std::string show(const Declaration& key);

/// The entries that give a key the value which `show` has spelled so. `forms` are its declarations.
/// There are none for "unset" if the key must have a value.
std::vector<Entry> entries_for(const std::string& shown,
                               const std::vector<const Declaration*>& forms);

/// Whether it takes one path, or one string of the user's own choice.
bool takes_text(const Declaration& key);

/// The paths that its variable holds, if it is one for paths.
std::vector<std::filesystem::path*> paths_in(const Declaration& key);

inline constexpr const char* kUnset = "unset";

}  // namespace lockstep::trainer
