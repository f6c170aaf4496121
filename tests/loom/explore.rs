//! Runs a model as it is, and then once for each way of weakening it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::fmt::Display;
use std::panic::{Location, RefUnwindSafe, catch_unwind};

const BROKEN: &str = "this does not hold";
/// How loom reports one.
const DATA_RACE: &str = "Causality violation";

/// A source of ordering that a model can be made to do without.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// The fence, or the access that is not relaxed, at this place in the product.
    At(&'static Location<'static>),
    /// All mutexes, which then still exclude but order nothing.
    Locks,
}

// Loom runs all of a model's threads on the test's own.
thread_local! {
    static USED: RefCell<BTreeSet<Source>> = RefCell::default();
    static WEAKENED: Cell<Option<Source>> = Cell::default();
}

/// Notes that the model uses `source`, and returns whether this run leaves its ordering in place.
pub fn orders(source: Source) -> bool {
    USED.with_borrow_mut(|used| used.insert(source));
    WEAKENED.get() != Some(source)
}

/// States what a model is there to show.
#[track_caller]
pub fn require(holds: bool, claim: impl Display) {
    assert!(holds, "{BROKEN}: {claim}");
}

/// Asserts that `model` passes in every execution, and fails in some as soon as any one of its
/// sources of ordering is weakened. That shows that the model can see what each is there for.
pub fn check(model: fn()) {
    check_all(|| loom::model(model));
}

/// As [`check`], for a function that runs several models. One of them must need each source.
pub fn check_all(run: impl Fn() + RefUnwindSafe) {
    run();
    let used = USED.take();
    assert!(!used.is_empty(), "the model reaches no ordering");
    for source in used {
        WEAKENED.set(Some(source));
        let outcome = catch_unwind(&run);
        WEAKENED.set(None);
        let Err(panic) = outcome else {
            panic!("the model passes without {source:?}; relax that, or extend the model");
        };
        // Loom also panics when it gives up on a model, which would prove nothing.
        let message = panic.downcast_ref::<String>().map_or("", String::as_str);
        let is_a_finding = [BROKEN, DATA_RACE].iter().any(|start| message.starts_with(start));
        assert!(is_a_finding, "without {source:?}, the model fails for another reason: {message}");
    }
}
