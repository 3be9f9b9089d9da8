from guard.verification.networks.layers import Convolution as Convolution
