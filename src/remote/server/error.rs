//! Why the server did not run a client's command.

use tonic::Status;

pub(super) type CommandResult<T> = Result<T, CommandError>;

#[derive(Debug, thiserror::Error)]
pub(super) enum CommandError {
    /// The command breaks the protocol, so no correct client sends it. This ends the connection.
    #[error("a bad request: {0}")]
    BadRequest(String),
    /// The device or a kernel's check rejected the command. For a step, this faults the stream.
    #[error(transparent)]
    Failed(#[from] crate::error::Error),
}

impl From<CommandError> for Status {
    fn from(error: CommandError) -> Self {
        match error {
            CommandError::BadRequest(_) => Self::invalid_argument(error.to_string()),
            CommandError::Failed(_) => Self::internal(error.to_string()),
        }
    }
}

macro_rules! bad_request {
    ($($text:tt)*) => { Err(CommandError::BadRequest(format!($($text)*))) };
}
pub(super) use bad_request;
