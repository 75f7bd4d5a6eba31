#pragma once

/// Marks a class or function that a shared library exports. Everything else is hidden.
#define LOCKSTEP_API [[gnu::visibility("default")]]

/// Hides a private class that is nested in an exported one, and would be exported with it.
#define LOCKSTEP_HIDDEN [[gnu::visibility("hidden")]]
