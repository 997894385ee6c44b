"""The callbacks for `fit`."""
