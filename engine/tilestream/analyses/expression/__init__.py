"""`expression`: do the patients' genes group them as the label and the model do?"""
