//! Makes RxM over verbs receive through one queue that all of an endpoint's connections share.
//!
//! RxM frees a connection before it reads that connection's last completions, and for each
//! message among them it posts a receive again. With a queue for each connection, that is a write
//! to freed memory. A peer can close at any time, so no polling of ours avoids it. A shared queue
//! outlives the connections.

use crate::offer::Offer;
use weft_core::settings::Value;
use weft_core::{Env, Error, Result, error};

const PROVIDER: &str = "verbs;ofi_rxm";
const SWITCH: &str = "FI_OFI_RXM_USE_SRX";

/// The terms on which to open the domain of `offer`, and its endpoints. The fabric takes the offer.
pub fn terms(offer: &Offer) -> Result<Offer> {
    let mut terms = offer.duplicate()?;
    if offer.provider() == PROVIDER {
        // The API has no flag for it, and the environment is not ours to write. RxM shares the
        // queue if the list of providers has "tcp" anywhere in it, and this list only excludes it.
        terms.set_provider(c"verbs;ofi_rxm;^tcp");
    }
    Ok(terms)
}

/// Adds the likely reason why a domain did not open on those terms.
pub fn explain(offer: &Offer, cause: Error) -> Error {
    if offer.provider() != PROVIDER {
        return cause;
    }
    let advice = "needs a NIC with shared receive queues; WEFT_TRANSPORT=verbs does not";
    Error::new(cause.kind(), format!("{cause}. {PROVIDER} {advice}"))
}

/// Refuses an environment that turns the shared queue off, which overrides our terms.
pub fn check(provider: &str, env: &Env) -> Result<()> {
    // libfabric spells on and off as our own settings do.
    if provider == PROVIDER && env.get(SWITCH).and_then(bool::parse) == Some(false) {
        return Err(error!(
            Usage,
            "with {SWITCH} off, {PROVIDER} crashes if a connection closes while one of its \
             messages is unread; unset it, or use WEFT_TRANSPORT=verbs"
        ));
    }
    Ok(())
}
