//! What the product's `sync` modules offer, made of loom's types, with orderings that
//! [`check`](crate::explore::check) can weaken.

use crate::explore::{Source, orders};
use crate::models::ordered_copy::on_store;
use loom::sync::atomic;
use std::ops::{Deref, DerefMut};
use std::panic::Location;
use std::sync::atomic::Ordering::{self, Relaxed};
use std::sync::{OnceLock, TryLockError, TryLockResult};

pub const STORES_KEEP_ORDER: bool = false;

#[track_caller]
fn in_force(ordering: Ordering) -> Ordering {
    if ordering != Relaxed && orders(Source::At(Location::caller())) { ordering } else { Relaxed }
}

#[track_caller]
pub fn fence(ordering: Ordering) {
    if in_force(ordering) != Relaxed {
        atomic::fence(ordering);
    }
}

/// # Safety
/// `place` must be valid for writes.
pub unsafe fn store_volatile<T>(place: *mut T, value: T) {
    // SAFETY: the caller's promise.
    unsafe { place.write(value) };
    on_store(place.addr()..place.addr() + size_of::<T>());
}

macro_rules! atomic {
    ($name:ident, $value:ty $(, $update:ident)*) => {
        #[derive(Default)]
        pub struct $name(atomic::$name);

        impl From<$value> for $name {
            fn from(value: $value) -> Self {
                Self(value.into())
            }
        }

        impl $name {
            #[track_caller]
            pub fn load(&self, ordering: Ordering) -> $value {
                self.0.load(in_force(ordering))
            }

            #[track_caller]
            pub fn store(&self, value: $value, ordering: Ordering) {
                self.0.store(value, in_force(ordering));
            }

            $(#[track_caller]
            pub fn $update(&self, value: $value, ordering: Ordering) -> $value {
                self.0.$update(value, in_force(ordering))
            })*
        }
    };
}

atomic!(AtomicBool, bool);
atomic!(AtomicUsize, usize, fetch_add, fetch_sub, fetch_and, fetch_or);

/// Loom's has no `const` constructor, so this is made at its first use, which must come before the
/// model starts a thread.
pub struct AtomicPtr<T>(OnceLock<atomic::AtomicPtr<T>>);

impl<T> AtomicPtr<T> {
    pub const fn new(pointer: *mut T) -> Self {
        assert!(pointer.is_null());
        Self(OnceLock::new())
    }

    fn made(&self) -> &atomic::AtomicPtr<T> {
        self.0.get_or_init(atomic::AtomicPtr::default)
    }

    #[track_caller]
    pub fn load(&self, ordering: Ordering) -> *mut T {
        self.made().load(in_force(ordering))
    }

    #[track_caller]
    pub fn compare_exchange(
        &self,
        seen: *mut T,
        new: *mut T,
        success: Ordering,
        failure: Ordering,
    ) -> Result<*mut T, *mut T> {
        self.made().compare_exchange(seen, new, in_force(success), in_force(failure))
    }
}

#[derive(Default)]
pub struct Mutex<T> {
    strong: loom::sync::Mutex<()>,
    /// Whether it is held, in a run whose locks are weakened.
    weak: atomic::AtomicBool,
    /// Never contended, since one of the other two is taken first.
    value: std::sync::Mutex<T>,
}

impl<T> From<T> for Mutex<T> {
    fn from(value: T) -> Self {
        Self { strong: Default::default(), weak: false.into(), value: value.into() }
    }
}

impl<T> Mutex<T> {
    pub fn try_lock(&self) -> TryLockResult<MutexGuard<'_, T>> {
        let hold = if orders(Source::Locks) {
            self.strong.try_lock().ok().map(Hold::Strong)
        } else {
            (!self.weak.swap(true, Relaxed)).then(|| Hold::Weak(&self.weak))
        };
        hold.map(|hold| self.guard(hold)).ok_or(TryLockError::WouldBlock)
    }

    fn guard<'a>(&'a self, hold: Hold<'a>) -> MutexGuard<'a, T> {
        MutexGuard { value: self.value.try_lock().expect("the lock excludes"), _hold: hold }
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    if orders(Source::Locks) {
        return mutex.guard(Hold::Strong(mutex.strong.lock().expect("no holder panics")));
    }
    while mutex.weak.compare_exchange(false, true, Relaxed, Relaxed).is_err() {
        loom::thread::yield_now();
    }
    mutex.guard(Hold::Weak(&mutex.weak))
}

enum Hold<'a> {
    Strong(loom::sync::MutexGuard<'a, ()>),
    Weak(&'a atomic::AtomicBool),
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        if let Self::Weak(held) = self {
            held.swap(false, Relaxed);
        }
    }
}

pub struct MutexGuard<'a, T> {
    // Released in this order.
    value: std::sync::MutexGuard<'a, T>,
    _hold: Hold<'a>,
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

/// To a model, a spin lock is a mutex that is only ever tried.
pub struct SpinMutex<T>(Mutex<T>);

pub type SpinMutexGuard<'a, T> = MutexGuard<'a, T>;

impl<T> SpinMutex<T> {
    pub fn new(value: T) -> Self {
        Self(value.into())
    }

    pub fn try_lock(&self) -> Option<SpinMutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }
}

pub fn back_off(_failures: usize) {
    loom::thread::yield_now();
}
