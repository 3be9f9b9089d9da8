from guard.verification.networks.network import Encoding as Encoding
