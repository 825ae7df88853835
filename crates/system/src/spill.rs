//! Bytes that wait in a temporary file.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::descriptors::{self, Descriptor};

/// A queue of pieces, in a file that has no name, so that not even a crash leaves it behind. All
/// that touches the file blocks.
pub struct Spill {
    /// `None` only while it is dropped.
    file: Option<(File, Descriptor)>,
    pieces: VecDeque<Piece>,
    end: u64,
}

struct Piece {
    offset: u64,
    size: usize,
    /// The file is never synced, so nothing else would show that a write was lost.
    checksum: u32,
}

impl Spill {
    pub fn new_in(directory: &Path) -> io::Result<Self> {
        let descriptor = descriptors::for_file().map_err(io::Error::other)?;
        let file = Some((tempfile::tempfile_in(directory)?, descriptor));
        Ok(Self { file, pieces: VecDeque::new(), end: 0 })
    }

    /// A failure leaves it as it was.
    pub fn push(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file().write_all_at(bytes, self.end)?;
        let (offset, size, checksum) = (self.end, bytes.len(), crc32fast::hash(bytes));
        self.pieces.push_back(Piece { offset, size, checksum });
        self.end += size as u64;
        Ok(())
    }

    pub fn next_size(&self) -> Option<usize> {
        self.pieces.front().map(|piece| piece.size)
    }

    /// Takes as many of the first pieces as fit into `room`. One that fails is never passed over.
    pub fn pop_into(&mut self, mut room: &mut [u8]) -> io::Result<()> {
        while let Some(piece) = self.pieces.front().filter(|piece| piece.size <= room.len()) {
            let bytes;
            (bytes, room) = room.split_at_mut(piece.size);
            self.file().read_exact_at(bytes, piece.offset)?;
            if crc32fast::hash(bytes) != piece.checksum {
                return Err(io::Error::other("the disk did not give back what was written"));
            }
            self.pieces.pop_front();
        }
        Ok(())
    }

    fn file(&self) -> &File {
        &self.file.as_ref().expect("it is not being dropped").0
    }
}

impl Drop for Spill {
    fn drop(&mut self) {
        // Freeing a large file takes a while.
        let file = self.file.take();
        super::tasks::spawn_blocking(|| drop(file));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn pieces_come_back_in_order_unless_the_disk_has_changed_them() {
        let mut spill = Spill::new_in(&std::env::temp_dir()).unwrap();
        for piece in ["ab", "cde", "fg"] {
            spill.push(piece.as_bytes()).unwrap();
        }
        let mut room = *b"......";
        spill.pop_into(&mut room).unwrap();
        assert_eq!((&room, spill.next_size()), (b"abcde.", Some(2)));

        spill.file().write_all_at(b"G", 6).unwrap();
        assert!(spill.pop_into(&mut room).unwrap_err().to_string().contains("did not give back"));
        assert_eq!(spill.next_size(), Some(2));
    }
}
