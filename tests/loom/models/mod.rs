//! The models. Each asserts only after its threads have ended, so that a failure unwinds no lock.

pub mod ordered_copy;
mod peer;
pub mod per_process;
mod tcp;

use std::sync::Arc;

/// Runs `one` and `other` side by side on `shared`, and returns it with their results.
fn race<S: 'static, A: 'static, B>(
    shared: S,
    one: impl FnOnce(&S) -> A + 'static,
    other: impl FnOnce(&S) -> B,
) -> (Arc<S>, A, B) {
    let shared = Arc::new(shared);
    let theirs = Arc::clone(&shared);
    let thread = loom::thread::spawn(move || one(&theirs));
    let other = other(&shared);
    (shared, thread.join().expect("only the main thread asserts"), other)
}
