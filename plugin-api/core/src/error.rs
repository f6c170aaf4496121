use std::{fmt, io, sync::Arc};

/// The result of every fallible Weft call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Whose fault an error is. It selects the code that NCCL sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// One argument is out of range.
    Argument,
    /// The calls or settings are legal one by one and wrong together.
    Usage,
    /// This host, its libraries or its devices failed.
    System,
    /// The peer or the path to it failed. Another path may work.
    Remote,
    /// The peer's host answered that nobody listens there: the peer is gone.
    Refused,
    /// A bug in Weft or in a plugin.
    Internal,
}

/// A failure, with a message that names the cause and, where there is one, the next step.
#[derive(Clone)]
pub struct Error(Arc<(ErrorKind, String)>);

impl Error {
    /// An error of `kind`. See also [`error!`](crate::error!).
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new((kind, message.into())))
    }

    /// Whose fault it is.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }
}

/// Builds an [`Error`] from a kind and a format string: `error!(Usage, "{n} is too many")`.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($format:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($format)+))
    };
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    #[cold]
    fn from(cause: io::Error) -> Self {
        use io::ErrorKind::*;
        let kind = match cause.kind() {
            ConnectionRefused => ErrorKind::Refused,
            BrokenPipe | ConnectionAborted | ConnectionReset | HostUnreachable | NetworkDown
            | NetworkUnreachable | TimedOut | UnexpectedEof => ErrorKind::Remote,
            _ => ErrorKind::System,
        };
        let remedy = match cause.raw_os_error() {
            Some(libc::EMFILE) => "; raise the descriptor limit with `ulimit -n`",
            _ => "",
        };
        Self::new(kind, format!("{cause}{remedy}"))
    }
}

/// Adds what was being attempted to an error, keeping its kind.
pub trait Context<T> {
    /// Puts `attempt()` and a colon before the message.
    fn context<S: fmt::Display>(self, attempt: impl FnOnce() -> S) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context<S: fmt::Display>(self, attempt: impl FnOnce() -> S) -> Result<T> {
        self.map_err(|cause| {
            let cause = cause.into();
            Error::new(cause.kind(), format!("{}: {cause}", attempt()))
        })
    }
}
